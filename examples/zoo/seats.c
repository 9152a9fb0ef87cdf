// Across two processes: each finds a free seat in a shared mapping and then takes it, in two steps, so
// both can get the same seat.
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SEATS = 16 };

static int book(atomic_int *seats, int customer) {
    for (int seat = 0; seat < SEATS; seat++) {
#ifdef FIXED
        int nobody = 0;
        if (atomic_compare_exchange_strong(&seats[seat], &nobody, customer))
            return seat;
#else
        if (seats[seat] == 0) {
            seats[seat] = customer;
            return seat;
        }
#endif
    }
    return -1;
}

int main(void) {
    atomic_int *seats =
        mmap(NULL, SEATS * sizeof *seats, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (seats == MAP_FAILED) {
        perror("mmap");
        return 2;
    }
    book(seats, 1);
    pid_t kiosk = fork();
    if (kiosk < 0) {
        perror("fork");
        return 2;
    }
    if (kiosk == 0)
        _exit(book(seats, 2));
    int seat = book(seats, 3), status;
    if (waitpid(kiosk, &status, 0) < 0 || !WIFEXITED(status)) {
        fprintf(stderr, "the kiosk died\n");
        return 2;
    }
    if (WEXITSTATUS(status) == seat) {
        fprintf(stderr, "seat %d was sold twice\n", seat);
        return 1;
    }
    return 0;
}
