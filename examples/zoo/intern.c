// Inside a shared library: two parsers intern the same tag and can get different ids. The race and its
// fix are in libintern.c.
#include <pthread.h>
#include <stdio.h>

int intern(const char *name);

struct document {
    const char *tags[3];
    int ids[3];
};

static void *parse(void *argument) {
    struct document *document = argument;
    for (int i = 0; i < 3; i++)
        document->ids[i] = intern(document->tags[i]);
    return NULL;
}

int main(void) {
    struct document documents[2] = {{.tags = {"html", "body", "table"}}, {.tags = {"html", "body", "table"}}};
    pthread_t parsers[2];
    intern("html");
    intern("body");
    for (int i = 0; i < 2; i++)
        pthread_create(&parsers[i], NULL, parse, &documents[i]);
    for (int i = 0; i < 2; i++)
        pthread_join(parsers[i], NULL);
    for (int i = 0; i < 3; i++) {
        if (documents[0].ids[i] != documents[1].ids[i]) {
            fprintf(stderr, "<%s> has two ids\n", documents[0].tags[i]);
            return 1;
        }
    }
    return 0;
}
