// Inside a shared library: intern() searches under the read lock and inserts under the write lock
// without searching again, so one name can get two ids. intern.c is the caller.
#include <pthread.h>
#include <string.h>

enum { CAPACITY = 64 };

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static const char *names[CAPACITY];
static int count;

static int find(const char *name) {
    for (int id = 0; id < count; id++)
        if (strcmp(names[id], name) == 0)
            return id;
    return -1;
}

// Returns the id of `name`, which must outlive the table, or -1 if the table is full.
int intern(const char *name) {
    pthread_rwlock_rdlock(&lock);
    int id = find(name);
    pthread_rwlock_unlock(&lock);
    if (id >= 0)
        return id;

    pthread_rwlock_wrlock(&lock);
#ifdef FIXED
    id = find(name);
#endif
    if (id < 0 && count < CAPACITY) {
        id = count++;
        names[id] = name;
    }
    pthread_rwlock_unlock(&lock);
    return id;
}
