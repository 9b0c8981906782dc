// Prints the most bytes a second that one thread reads from huge pages. The fastest way to read differs from one
// CPU to the next, so it tries several: one or more streams at once, with and without prefetch instructions.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#define WIDTH 64
#elif defined(__AVX2__)
#define WIDTH 32
#else
#define WIDTH 16
#endif
#define SIZE (512L << 20)
#define LINE 64

typedef long vector __attribute__((vector_size(WIDTH))); // a wider one would pass through the stack
volatile long sink;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline __attribute__((always_inline)) double rate(const char *memory, int streams, int ahead) {
    long length = SIZE / streams - 4096 - LINE; // so that the streams fall in different sets of the caches
    vector seen = {0};
    double began = now();
    for (const char *place = memory; place < memory + length; place += LINE)
#pragma GCC unroll 8
        for (int stream = 0; stream < streams; stream++) {
            const vector *line = (const vector *)(place + stream * length);
            if (ahead) __builtin_prefetch((const char *)line + ahead);
            vector all = line[0];
#pragma GCC unroll 4
            for (int part = 1; part < LINE / WIDTH; part++) all ^= line[part];
            seen ^= all;
        }
    for (int word = 0; word < WIDTH / 8; word++) sink ^= seen[word];
    return streams * length / (now() - began);
}

int main(void) {
    char *memory = mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return 1;
    madvise(memory, SIZE, MADV_HUGEPAGE);
    memset(memory, 1, SIZE);
    double best = 0;
    for (int ahead = 0; ahead <= 4096; ahead = ahead ? 2 * ahead : 512) {
        double rates[] = {rate(memory, 1, ahead), rate(memory, 2, ahead), rate(memory, 4, ahead), rate(memory, 8, ahead)};
        for (int way = 0; way < 4; way++) best = rates[way] > best ? rates[way] : best;
    }
    printf("%.0f\n", best);
}
