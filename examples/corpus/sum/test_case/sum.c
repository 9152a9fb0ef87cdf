// Adds up the numbers on standard input, and prints the sum after a label.
#include <stdio.h>

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s LABEL\n", argv[0]);
        return 2;
    }
    int sum = 0;
    for (int number; scanf("%d", &number) == 1;) sum += number;
    printf("%s: %d\n", argv[1], sum);
}
