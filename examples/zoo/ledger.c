// Lost update: post() reads the balance and writes it back without the lock, so one of two concurrent
// postings can vanish.
#include <pthread.h>
#include <stdio.h>

struct account {
    pthread_mutex_t lock;
    long balance;
};

static struct account shop = {PTHREAD_MUTEX_INITIALIZER, 0};

static void post(struct account *account, long cents) {
#ifdef FIXED
    pthread_mutex_lock(&account->lock);
#endif
    long balance = account->balance + cents;
    account->balance = balance;
#ifdef FIXED
    pthread_mutex_unlock(&account->lock);
#endif
}

static void *close_till(void *takings) {
    for (long *cents = takings; *cents; cents++)
        post(&shop, *cents);
    return NULL;
}

int main(void) {
    long takings[2][4] = {{1250, 399, 851, 0}, {4200, 300, 3000, 0}};
    pthread_t tills[2];
    for (int i = 0; i < 2; i++)
        pthread_create(&tills[i], NULL, close_till, takings[i]);
    for (int i = 0; i < 2; i++)
        pthread_join(tills[i], NULL);
    if (shop.balance != 10000) {
        fprintf(stderr, "balance is %ld, expected 10000\n", shop.balance);
        return 1;
    }
    return 0;
}
