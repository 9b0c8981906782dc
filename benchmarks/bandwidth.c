// Prints the bytes a second that one thread reads from huge pages, for about as long as a request decodes.
// One stream read in order, with no prefetch instruction, is the fastest pattern on Zen 4.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

typedef long line __attribute__((vector_size(64)));
volatile long sink;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(void) {
    long size = 720L << 20;
    line *memory = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return 1;
    madvise(memory, size, MADV_HUGEPAGE);
    memset(memory, 1, size);
    int passes = 24;
    double began = now();
    for (int pass = 0; pass < passes; pass++) {
        line seen = {0};
        for (line *place = memory; place < memory + size / sizeof(line); place += 2) seen ^= place[0] ^ place[1];
        for (int word = 0; word < 8; word++) sink ^= seen[word];
    }
    printf("%.0f\n", passes * size / (now() - began));
}
