// The MLP of a layer, and routed experts in its place. An expert is read once in a step, for all the rows that
// chose it, and not at all if none did.
#pragma once
#include "attention.h"

enum { GATE, UP, DOWN };
typedef Matrix Mlp[3];

// One of the experts that a row has chosen.
typedef struct {
    int expert, rank; // the row's place among those that chose this expert
    float weight;
} Choice;

// The rows that chose one expert.
typedef struct {
    long first, count; // among the rows of all groups
    byte *input;
} Group;

typedef struct {
    Choice *choices; // [row][per_token]
    Group *groups;   // by expert
    int *chosen;     // the experts that have rows, then -1
    byte *input;
    float *scores, *outputs[3]; // of the router; and of GATE, UP and DOWN, group after group
} Routing;

// gate = SiLU(gate) * up
static void activate(float *gate, const float *up, long size) {
    for (long at = 0; at < size; at += LANES) {
        floats x = AT(floats, gate + at);
        AT(floats, gate + at) = x / (1 + exp_of(-x)) * AT(floats, up + at);
    }
}

// Choose one row's experts. They are distinct and in range, whatever the scores. The scores are overwritten.
static void choose(const Shape *shape, float *scores, Choice *choices) {
    for (int slot = 0; slot < shape->per_token; slot++) {
        int best = -1;
        for (int expert = 0; expert < shape->experts; expert++) {
            if (best >= 0 && !(scores[expert] > scores[best])) continue;
            int earlier = 0;
            while (earlier < slot && choices[earlier].expert != expert) earlier++;
            if (earlier == slot) best = expert;
        }
        choices[slot].expert = best;
    }
    float top = scores[choices[0].expert], total = 0;
    for (int at = 0; at < shape->experts; at += LANES) AT(floats, scores + at) = exp_of(AT(floats, scores + at) - top);
    ROLLED for (int at = 0; at < (shape->normalized ? shape->per_token : shape->experts); at++)
        total += scores[shape->normalized ? choices[at].expert : at];
    ROLLED for (int slot = 0; slot < shape->per_token; slot++) choices[slot].weight = scores[choices[slot].expert] / total;
}

INLINE long most_groups(const Shape *shape, long count) { return MIN(shape->experts, count * shape->per_token); }
// Of the rows of input in a Routing. Each group has TALL more than it counts, for its last tile.
INLINE long routed_floats(const Shape *shape) { return padded(MAX(shape->hidden, shape->intermediate)); }

static void group_by_expert(const Shape *shape, const Routing *r, long count) {
    ROLLED for (int expert = 0; expert < shape->experts; expert++) r->groups[expert].count = 0;
    ROLLED for (Choice *choice = r->choices; choice < r->choices + count * shape->per_token; choice++)
        choice->rank = r->groups[choice->expert].count++;
    long first = 0, used = 0;
    ROLLED for (int expert = 0; expert < shape->experts; expert++) {
        Group *group = r->groups + expert;
        if (!group->count) continue;
        group->first = first, group->input = r->input + (first + used * TALL) * 4 * routed_floats(shape);
        r->chosen[used++] = expert, first += group->count;
    }
    ROLLED for (; used < most_groups(shape, count); used++) r->chosen[used] = -1;
}

// The products with matrices from:to of every chosen expert, in one phase. The number of its tasks must not depend
// on the choices: a thread that is late would read those of a later layer.
static void expert_products(Member *me, const Shape *shape, const Routing *r, const Mlp *mlps, long count, int from, int to) {
    long matrices = most_groups(shape, count) * (to - from), panels = groups_of(mlps[0][from].rows, PANEL);
    long share = share_of(panels, groups_of(8 * me->team->threads, matrices)), parts = groups_of(panels, share);
    SHARED(task, matrices * parts) {
        long expert = r->chosen[task / parts / (to - from)], which = from + task / parts % (to - from), first = task % parts * share;
        if (expert < 0) continue;
        const Group *group = r->groups + expert;
        float *out = r->outputs[which] + group->first * panels * PANEL;
        multiply(me, mlps[expert] + which, first, MIN(panels, first + share), group->input, group->count, out, 0);
    }
}

// Add to each row of x its experts' outputs for that row of `normed`. The router's scores are in `r`.
static void mix(Member *me, const Shape *shape, const Routing *r, const Mlp *mlps, const float *normed, long count, float *x) {
    const long hidden = padded(shape->hidden), inner = padded(shape->intermediate), each = shape->per_token;
#define EACH_CHOICE for (const Choice *choice = r->choices + row * each; choice < r->choices + (row + 1) * each; choice++)
#define GROUP (r->groups + choice->expert)
#define OUTPUT(which, width) (r->outputs[which] + (GROUP->first + choice->rank) * (width))
    SHARED(row, count) choose(shape, r->scores + row * padded(shape->experts), r->choices + row * each);
    SHARED(task, 1) group_by_expert(shape, r, count);
    int together = 2; // gate and up, unless some expert's take different inputs
    ROLLED for (int expert = 0; expert < shape->experts; expert++)
        if (!same_input(mlps[expert] + GATE, mlps[expert] + UP)) together = 1;
    ROLLED for (int from = GATE; from < DOWN; from += together) {
        SHARED(row, count) EACH_CHOICE
            encode(mlps[choice->expert] + from, normed + row * hidden, choice->rank, GROUP->count, GROUP->input);
        expert_products(me, shape, r, mlps, count, from, from + together);
    }
    SHARED(row, count) EACH_CHOICE {
        activate(OUTPUT(GATE, inner), OUTPUT(UP, inner), inner);
        encode(mlps[choice->expert] + DOWN, OUTPUT(GATE, inner), choice->rank, GROUP->count, GROUP->input);
    }
    expert_products(me, shape, r, mlps, count, DOWN, DOWN + 1);
    SHARED(row, count) EACH_CHOICE {
        const floats weight = choice->weight * shape->residual;
        const float *output = OUTPUT(DOWN, hidden);
        for (float *at = x + row * hidden; at < x + (row + 1) * hidden; at += LANES, output += LANES)
            AT(floats, at) = FMA(AT(floats, output), weight, AT(floats, at));
    }
}
