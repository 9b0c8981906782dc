// A range of decoder layers, and the head, each in one call. library.py mirrors the types.
#include "experts.h"

typedef struct {
    Matrix query, key, value, output, router;
    const Mlp *mlps; // one, or each expert's
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm;
    int window; // 0 for none
} Layer;

typedef struct {
    Team team;
    const Shape *shape;
    const float *x; // [count][hidden]
    float *out;     // the same for `forward`; [count][padded vocabulary] for `head`
    byte *scratch;
    int count;
    const Layer *layers; // for `forward`. The cache has as many, in this order
    const Span *spans;
    byte *cache;
    int layer_count, span_count, cache_blocks;
    const Matrix *head; // for `head`
    const float *norm;
} Job;

typedef struct {
    float *x, *normed, *query, *key, *value, *mixed, *gate, *up, *turns, *own;
    byte *input;
    Routing routing;
    long own_floats, bytes;
} Scratch;

static Scratch divide(const Job *job) {
    const Shape *shape = job->shape;
    long count = job->count, hidden = padded(shape->hidden), inner = padded(shape->intermediate), longest = 0, used = 0;
    long queries = padded(shape->heads * shape->head_dim), keys = padded(shape->kv_heads * shape->head_dim);
    for (int span = 0; span < job->span_count; span++)
        longest = MAX(longest, job->spans[span].position + job->spans[span].count);
    Scratch s = {.own_floats = TALL * (padded(shape->head_dim) + padded(longest))}; // for `attend`
    if (LANES == 8) s.own_floats = MAX(s.own_floats, MAX(hidden, MAX(inner, queries)) * PANEL / 2); // for `unslim`
    // The spare block lets a vector be read across the end of a head.
#define TAKE(name, size) s.name = (void *)(job->scratch + used), used += 4 * (padded(size) + BLOCK)
    TAKE(x, count * hidden), TAKE(normed, count * hidden), TAKE(turns, count * shape->head_dim);
    TAKE(query, count * queries), TAKE(key, count * keys), TAKE(value, count * keys), TAKE(mixed, count * queries);
    TAKE(own, job->team.threads * s.own_floats), TAKE(input, (count + TALL) * MAX(hidden, MAX(inner, queries)));
    if (shape->experts) {
        long choices = count * shape->per_token, groups = most_groups(shape, count);
        TAKE(routing.scores, count * padded(shape->experts)), TAKE(routing.choices, choices * sizeof(Choice) / 4);
        TAKE(routing.groups, shape->experts * sizeof(Group) / 4), TAKE(routing.chosen, groups);
        TAKE(routing.input, (choices + groups * TALL) * routed_floats(shape));
        for (int which = GATE; which <= DOWN; which++) TAKE(routing.outputs[which], choices * (which == DOWN ? hidden : inner));
    } else {
        TAKE(gate, count * inner), TAKE(up, count * inner);
    }
    s.bytes = used;
    return s;
}

static void pad(float *row, long size) {
    for (long k = size; k < padded(size); k++) row[k] = 0;
}

static void rms_norm(const float *x, const float *weight, int size, float eps, float *out) {
    floats squares = 0;
    int k = 0;
    for (; k + LANES <= size; k += LANES) squares = FMA(AT(floats, x + k), AT(floats, x + k), squares);
    float sum = sum_of(squares);
    ROLLED for (; k < size; k++) sum += x[k] * x[k];
    float scale = 1 / __builtin_sqrtf(sum / size + eps);
    for (k = 0; k + LANES <= size; k += LANES) AT(floats, out + k) = AT(floats, x + k) * scale * AT(floats, weight + k);
    ROLLED for (; k < size; k++) out[k] = x[k] * scale * weight[k];
}

// Norm the rows of x, which are `stride` apart, and make them the input of w.
static void norm_for(Member *me, const Job *job, const Scratch *s, const float *x, long stride, const float *weight,
                     const Matrix *w) {
    SHARED(row, job->count) {
        float *normed = s->normed + row * padded(w->columns);
        rms_norm(x + row * stride, weight, w->columns, job->shape->eps, normed);
        pad(normed, w->columns);
        encode(w, normed, row, job->count, s->input);
    }
}

// Multiply the normed rows by w. They are the input of `last`, which may be of another kind.
static void project(Member *me, const Job *job, const Scratch *s, const Matrix *last, const Matrix *w, float *out) {
    if (!same_input(last, w)) SHARED(row, job->count) encode(w, s->normed + row * padded(w->columns), row, job->count, s->input);
    product(me, w, s->input, job->count, out, 0);
}

static const Span *span_of(const Job *job, long row, int *position) {
    const Span *span = job->spans;
    for (; row >= span->count; span++) row -= span->count;
    *position = span->position + row;
    return span;
}

INLINE byte *cache_of(const Job *job, long layer) { return job->cache + layer * job->cache_blocks * block_bytes(job->shape); }

// Rotate one row's queries and keys, and put its keys and values in the cache.
static void place(const Job *job, const Scratch *s, int index, long row) {
    const Shape *shape = job->shape;
    const Layer *layer = job->layers + index;
    int position, size = shape->head_dim;
    const Span *span = span_of(job, row, &position);
    byte *block = cache_of(job, index) + span->blocks[position / PANEL] * block_bytes(shape);
    for (int head = 0; head < shape->heads; head++) {
        float *query = s->query + row * padded(layer->query.rows) + head * size;
        if (layer->query_norm) rms_norm(query, layer->query_norm, size, shape->eps, query);
        rotate(query, s->turns + row * size, size / 2);
    }
    for (int head = 0; head < shape->kv_heads; head++) {
        long at = row * padded(layer->key.rows) + head * size, width = cache_width(shape), lane = position % PANEL;
        if (layer->key_norm) rms_norm(s->key + at, layer->key_norm, size, shape->eps, s->key + at);
        rotate(s->key + at, s->turns + row * size, size / 2);
        byte *values = block + head * 2 * values_bytes(shape), *keys = values + values_bytes(shape);
        remember(shape, s->value + at, values + width * lane * size, 1);
        remember(shape, s->key + at, keys + width * lane, PANEL);
    }
}

static void attention(Member *me, const Job *job, const Scratch *s, int index) {
    const Shape *shape = job->shape;
    const Layer *layer = job->layers + index;
    long count = job->count, hidden = padded(shape->hidden), width = padded(layer->query.rows), tiles = 0;
    norm_for(me, job, s, s->x, hidden, layer->attention_norm, &layer->query);
    product(me, &layer->query, s->input, count, s->query, 0);
    project(me, job, s, &layer->query, &layer->key, s->key);
    project(me, job, s, &layer->key, &layer->value, s->value);
    SHARED(row, count) place(job, s, index, row);
#define TILES(span) groups_of((span)->count * (shape->heads / shape->kv_heads), TALL)
    for (int span = 0; span < job->span_count; span++) tiles += TILES(job->spans + span);
    SHARED(task, tiles * shape->kv_heads) {
        const Span *span = job->spans;
        long tile = task % tiles, at = 0;
        for (; tile >= TILES(span); span++) tile -= TILES(span), at += span->count * width;
        attend(shape, span, cache_of(job, index), layer->window, task / tiles, tile * TALL, s->query + at, s->mixed + at, me->own);
    }
    SHARED(row, count) {
        pad(s->mixed + row * width, layer->query.rows);
        encode(&layer->output, s->mixed + row * width, row, count, s->input);
    }
    product(me, &layer->output, s->input, count, s->x, shape->residual);
}

static void mlp(Member *me, const Job *job, const Scratch *s, const Layer *layer) {
    const Matrix *w = layer->mlps[0];
    long count = job->count, width = padded(w[GATE].rows);
    norm_for(me, job, s, s->x, padded(job->shape->hidden), layer->mlp_norm, w + GATE);
    product(me, w + GATE, s->input, count, s->gate, 0);
    project(me, job, s, w + GATE, w + UP, s->up);
    SHARED(row, count) {
        activate(s->gate + row * width, s->up + row * width, width);
        encode(w + DOWN, s->gate + row * width, row, count, s->input);
    }
    product(me, w + DOWN, s->input, count, s->x, job->shape->residual);
}

static void experts(Member *me, const Job *job, const Scratch *s, const Layer *layer) {
    norm_for(me, job, s, s->x, padded(job->shape->hidden), layer->mlp_norm, &layer->router);
    product(me, &layer->router, s->input, job->count, s->routing.scores, 0);
    mix(me, job->shape, &s->routing, layer->mlps, s->normed, job->count, s->x);
}

EXPORT long scratch_bytes(const Job *job) { return divide(job).bytes; }

// Each of the team's threads calls this, with its own number.
EXPORT void forward(Job *job, int thread) {
    Scratch s = divide(job);
    Member *me = &(Member){&job->team, .own = s.own + thread * s.own_floats};
    long hidden = job->shape->hidden;
    SHARED(row, job->count) {
        int position;
        span_of(job, row, &position);
        rotation(job->shape, position, s.turns + row * job->shape->head_dim);
        __builtin_memcpy(s.x + row * padded(hidden), job->x + row * hidden, 4 * hidden);
        pad(s.x + row * padded(hidden), hidden);
    }
    for (int index = 0; index < job->layer_count; index++) {
        attention(me, job, &s, index);
        if (job->shape->experts) experts(me, job, &s, job->layers + index);
        else mlp(me, job, &s, job->layers + index);
    }
    SHARED(row, job->count) __builtin_memcpy(job->out + row * hidden, s.x + row * padded(hidden), 4 * hidden);
}

EXPORT void head(Job *job, int thread) {
    Scratch s = divide(job);
    Member *me = &(Member){&job->team, .own = s.own + thread * s.own_floats};
    norm_for(me, job, &s, job->x, job->shape->hidden, job->norm, job->head);
    product(me, job->head, s.input, job->count, job->out, 0);
}

// The rows of x times `head`, with no norm. The shape's `hidden` is that matrix's number of columns.
EXPORT void project_rows(Job *job, int thread) {
    Scratch s = divide(job);
    Member *me = &(Member){&job->team, .own = s.own + thread * s.own_floats};
    long columns = job->head->columns;
    SHARED(row, job->count) {
        float *copy = s.normed + row * padded(columns);
        __builtin_memcpy(copy, job->x + row * columns, 4 * columns);
        pad(copy, columns);
        encode(job->head, copy, row, job->count, s.input);
    }
    product(me, job->head, s.input, job->count, job->out, 0);
}
