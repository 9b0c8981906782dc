// Prints the bytes a second that one thread reads from memory: the best of 1, 2 and 4 streams, in huge pages.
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
    double best = 0;
    for (int turn = 0; turn < 9; turn++) {
        long streams = 1 << turn % 3, length = size / sizeof(line) / streams - 66;
        line seen = {0};
        double began = now();
        for (long at = 0; at < length; at += 2)
            for (line *place = memory + at; place < memory + streams * length; place += length) seen ^= place[0] ^ place[1];
        for (int word = 0; word < 8; word++) sink ^= seen[word];
        double rate = streams * length * sizeof(line) / (now() - began);
        best = rate > best ? rate : best;
    }
    printf("%.0f\n", best);
}
