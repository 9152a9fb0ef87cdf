// Behind a 10 ms timer: answer() tests the request's state and then sets it. If the timer expires in
// between, the client gets both the reply and the timeout.
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

enum state { PENDING, REPLIED, TIMED_OUT };

static _Atomic enum state state;
static atomic_int answers;
static sem_t cancelled;

static void answer(enum state outcome) {
#ifdef FIXED
    enum state expected = PENDING;
    if (!atomic_compare_exchange_strong(&state, &expected, outcome))
        return;
#else
    if (state != PENDING)
        return;
    state = outcome;
#endif
    answers++;
}

static void *timer(void *unused) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += 10 * 1000 * 1000;
    deadline.tv_sec += deadline.tv_nsec / 1000000000;
    deadline.tv_nsec %= 1000000000;
    while (sem_timedwait(&cancelled, &deadline) != 0) {
        if (errno == ETIMEDOUT) {
            answer(TIMED_OUT);
            break;
        }
    }
    return unused;
}

static void *backend(void *unused) {
    answer(REPLIED);
    sem_post(&cancelled);
    return unused;
}

int main(void) {
    pthread_t threads[2];
    sem_init(&cancelled, 0, 0);
    pthread_create(&threads[0], NULL, timer, NULL);
    pthread_create(&threads[1], NULL, backend, NULL);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    if (answers != 1) {
        fprintf(stderr, "one request got %d answers\n", answers);
        return 1;
    }
    return 0;
}
