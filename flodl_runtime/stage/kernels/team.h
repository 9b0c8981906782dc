// Sharing a job among threads. Every thread runs the same code and takes what tasks are left of each phase.
// A phase ends when its tasks are done, so nobody waits for a thread that is late and holds none.
#pragma once
#include "vectors.h"

int sched_yield(void);
int usleep(unsigned);

typedef struct {
    long taken, gap[15], done; // tasks of all phases so far, on cache lines of their own
    int threads;
} Team;

typedef struct {
    Team *team;
    long passed; // the tasks of the phases before this one
    float *own;  // scratch memory that no other thread uses
} Member;

static long next_task(Member *me, long tasks, int finished) {
    Team *team = me->team;
    long end = me->passed + tasks;
    if (team->threads == 1) { // an atomic would wait for the loads under way
        if (team->taken < end) return team->taken++ - me->passed;
        team->done = end;
    } else {
        if (finished) __atomic_add_fetch(&team->done, 1, __ATOMIC_RELEASE);
        for (long task = __atomic_load_n(&team->taken, __ATOMIC_RELAXED); task < end;)
            if (__atomic_compare_exchange_n(&team->taken, &task, task + 1, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
                return task - me->passed;
    }
    for (long turn = 0; __atomic_load_n(&team->done, __ATOMIC_ACQUIRE) < end; turn++) {
        if (turn > 3000) usleep(50); // the task's thread has lost its core, and may want this one
        else if (turn > 1000) sched_yield();
#if defined(__x86_64__)
        else _mm_pause();
#endif
    }
    me->passed = end;
    return -1;
}

#define SHARED(task, tasks) for (long task = next_task(me, tasks, 0); task >= 0; task = next_task(me, tasks, 1))
