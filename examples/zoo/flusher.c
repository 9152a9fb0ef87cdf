// Lost wake-up: log_close() sets the flag and signals without the lock. If that falls between the
// flusher's test and its wait, the flusher sleeps for ever.
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static size_t buffered, flushed;
static atomic_bool closing;

static void *flush_loop(void *unused) {
    pthread_mutex_lock(&lock);
    for (;;) {
        flushed += buffered;
        buffered = 0;
        if (closing)
            break;
        pthread_cond_wait(&changed, &lock);
    }
    pthread_mutex_unlock(&lock);
    return unused;
}

static void log_write(const char *line) {
    pthread_mutex_lock(&lock);
    buffered += strlen(line);
    if (buffered >= 4096)
        pthread_cond_signal(&changed);
    pthread_mutex_unlock(&lock);
}

static void log_close(pthread_t flusher) {
#ifdef FIXED
    pthread_mutex_lock(&lock);
    closing = 1;
    pthread_mutex_unlock(&lock);
#else
    closing = 1;
#endif
    pthread_cond_signal(&changed);
    pthread_join(flusher, NULL);
}

int main(void) {
    pthread_t flusher;
    pthread_create(&flusher, NULL, flush_loop, NULL);
    log_write("started\n");
    log_write("stopped\n");
    log_close(flusher);
    if (flushed != 16) {
        fprintf(stderr, "flushed %zu of 16 bytes\n", flushed);
        return 1;
    }
    return 0;
}
