// Publish before initialise: add_route() counts a slot before it fills it, so a lookup can follow the
// slot's null path and crash.
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

struct route {
    const char *path;
    int status;
};

static struct route table[8];
static atomic_int count;

// One thread adds routes; any thread may look them up.
static void add_route(const char *path, int status) {
#ifdef FIXED
    int slot = atomic_load(&count);
#else
    int slot = atomic_fetch_add(&count, 1);
#endif
    table[slot] = (struct route){path, status};
#ifdef FIXED
    atomic_store(&count, slot + 1);
#endif
}

static int lookup(const char *path) {
    for (int slot = atomic_load(&count) - 1; slot >= 0; slot--)
        if (strcmp(table[slot].path, path) == 0)
            return table[slot].status;
    return 404;
}

static void *load_admin_module(void *unused) {
    add_route("/admin", 403);
    return unused;
}

static void *probe_health(void *status) {
    *(int *)status = lookup("/health");
    return NULL;
}

int main(void) {
    pthread_t loader, prober;
    int status = 0;
    add_route("/health", 200);
    pthread_create(&loader, NULL, load_admin_module, NULL);
    pthread_create(&prober, NULL, probe_health, &status);
    pthread_join(loader, NULL);
    pthread_join(prober, NULL);
    if (status != 200 || lookup("/admin") != 403) {
        fprintf(stderr, "a route is missing\n");
        return 1;
    }
    return 0;
}
