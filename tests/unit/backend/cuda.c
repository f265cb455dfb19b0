/* Each CUDA op against the CPU's scalar one. A case runs once on each side, from the same seed, and
 * what it shows must agree. */
#include "backend/backend.h"
#include "backend/samples.h"
#include "backend/sift.h"
#include "store/lift.h"

enum { SKIPPED = 77, SESSIONS = 2, MOST_ROWS = 330, MOST_LOANS = 64 };

#define POOL (320 * HR_MIB)
#define WORKSPACE (96 * HR_MIB)

/* Of the error's length, against the result's. */
#define FLOATS 2e-5
#define HALVES 2e-3
#define BYTES 8e-3

typedef struct side {
    hr_store store;
    hr_backend *backend;
    hr_state states[SESSIONS];
    hr_pass pass;
    hr_run runs[SESSIONS];
    hr_token tokens[MOST_ROWS];
    uint32_t wanted[MOST_ROWS];
    uint64_t seed;
    hr_weight weights[MOST_LOANS];
    struct {
        void *memory;
        size_t bytes;
    } loans[MOST_LOANS];
    size_t weight_count, loan_count;
    float *shown;
    size_t shown_count, shown_capacity;
} side;

/* What a case varies. */
typedef struct trial {
    hr_geometry geometry;
    hr_backend_options options;
    hr_layout layout;
    uint32_t rows, variant;
    size_t card_experts; /* bytes; 0 for all */
} trial;

static hr_source *source;
static hr_catalogue *catalogue;
static hr_error err;

/* ---- The rig ------------------------------------------------------------------------------- */

static void *lend(side *s, size_t bytes) {
    assert_in_range(s->loan_count, 0, MOST_LOANS - 1);
    void *memory = s->backend->acquire(s->backend, bytes, &err);
    assert_ok(memory, err);
    s->loans[s->loan_count].bytes = bytes;
    return s->loans[s->loan_count++].memory = memory;
}

static void open_side(side *s, const trial *t, bool on_card) {
    *s = (side){.seed = 1 + t->variant};
    hr_backend_options options = t->options;
    options.isa = "scalar";
    options.threads = 2;
    options.graphs = true;
    assert_ok(hr_store_open(&s->store, source, catalogue, HR_READER_AUTO, false, &err), err);
    s->backend =
        (on_card ? hr_cuda_backend : hr_cpu_backend)(&t->geometry, &s->store, &options, &err);
    assert_ok(s->backend && hr_store_set_pool(&s->store, POOL, &err), err);
    if ((s->store.card = s->backend->card)) {
        assert_ok(s->store.vram = hr_vram_create(s->store.card, s->store.cache, &err), err);
        size_t tight = hr_vram_get_sizes(s->store.vram).least + WORKSPACE + t->card_experts +
                       SESSIONS * s->backend->state.recurrent_bytes;
        assert_ok(hr_vram_reserve(s->store.vram, t->card_experts ? tight : POOL, &err) &&
                      hr_vram_fill(s->store.vram, NULL, 0, NULL, &err),
                  err);
    }
    s->pass = (hr_pass){.backend = s->backend, .workspace = lend(s, WORKSPACE)};
    for (size_t i = 0; i < SESSIONS; i++)
        assert_ok(hr_state_init(&s->states[i], s->backend, &err), err);
}

static void close_side(side *s) {
    for (size_t i = 0; i < SESSIONS; i++)
        hr_state_free(&s->states[i]);
    while (s->loan_count--)
        s->backend->release(s->backend, s->loans[s->loan_count].memory,
                            s->loans[s->loan_count].bytes);
    hr_store_close(&s->store);
    s->backend->destroy(s->backend);
}

static void compare(void (*run)(side *, const trial *), const trial *t, double tolerance) {
    static side sides[2];
    for (int on_card = 0; on_card < 2; on_card++) {
        open_side(&sides[on_card], t, on_card);
        run(&sides[on_card], t);
        close_side(&sides[on_card]);
    }
    /* Each stretch by itself, so that a large result does not hide a wrong small one. */
    enum { STRETCH = 4096 };
    assert_true(sides[0].shown_count && sides[0].shown_count == sides[1].shown_count);
    for (size_t first = 0; first < sides[0].shown_count; first += STRETCH) {
        double error = 0, length = 0;
        size_t start =
            sides[0].shown_count - first < STRETCH / 2 && first ? first - STRETCH / 2 : first;
        for (size_t i = start; i < HR_MIN(first + STRETCH, sides[0].shown_count); i++) {
            error += pow((double)sides[0].shown[i] - sides[1].shown[i], 2);
            length += pow(sides[0].shown[i], 2);
        }
        if (!(sqrt(error) <= tolerance * sqrt(length)))
            fail_msg("%s %u x %u, %u rows, variant %u: error %.3g from value %zu of %zu",
                     hr_types[t->layout.type].name, t->layout.rows, t->layout.cols, t->rows,
                     t->variant, sqrt(error / length), first, sides[0].shown_count);
    }
    free(sides[0].shown);
    free(sides[1].shown);
}

static trial plain_trial(void) {
    return (trial){.geometry = *hr_catalogue_geometry(catalogue), .options.draft = 3};
}

/* A batch of a run for each session that has rows. The last `tentative` of the first's are a draft.
 */
static void begin(side *s, uint32_t first_rows, uint32_t second_rows, uint32_t tentative) {
    hr_batch batch = {.tokens = s->tokens, .runs = s->runs, .wanted = s->wanted};
    for (size_t i = 0; i < SESSIONS; i++) {
        uint32_t rows = i ? second_rows : first_rows;
        hr_state *state = &s->states[i];
        if (!rows) continue;
        if (s->loan_count && s->backend->state.page_bytes)
            assert_ok(hr_state_reserve(state, state->length + rows, &err), err);
        s->runs[batch.run_count++] =
            (hr_run){state, batch.rows, rows, state->length, .tentative = i ? 0 : tentative};
        batch.rows += rows;
    }
    for (; batch.wanted_count < batch.rows; batch.wanted_count++)
        s->wanted[batch.wanted_count] = batch.wanted_count;
    s->pass.batch = batch;
    s->pass.used = 0;
    s->backend->begin(&s->pass);
}

/* Half of a draft is accepted. */
static void finish(side *s) {
    s->backend->finish(&s->pass);
    assert_ok(hr_pass_live(&s->pass), s->pass.error);
    assert_true(s->pass.peak <= WORKSPACE);
    for (const hr_run *run = s->runs; run < s->runs + s->pass.batch.run_count; run++)
        run->state->length += run->rows - (run->tentative + 1) / 2;
}

static hr_buffer noise(side *s, uint32_t rows, uint32_t width) {
    fence f = {0};
    hr_buffer buffer = hr_pass_buffer(&s->pass, rows, width);
    size_t count = (size_t)rows * width;
    s->backend->upload(s->backend, buffer.address, random_floats(&f, count, 1, &s->seed),
                       count * sizeof(float));
    check_and_free(&f);
    return buffer;
}

static void show(side *s, hr_buffer rows) {
    size_t count = (size_t)rows.rows * rows.width;
    assert_ok(hr_grow(&s->shown, &s->shown_capacity, s->shown_count + count, sizeof(float), &err) &&
                  s->backend->download(s->backend, s->shown + s->shown_count, rows.address,
                                       count * sizeof(float), &err),
              err);
    s->shown_count += count;
}

/* The CPU gets it as floats, so that its result is exact. */
static const hr_weight *weight(side *s, hr_layout layout) {
    fence f = {0};
    hr_matrix stored = random_matrix(&f, layout, RANDOM, &s->seed);
    hr_weight *w = &s->weights[s->weight_count++];
    *w = (hr_weight){.matrix = {layout}, .home = HR_IN_VRAM};
    if (!s->backend->card) {
        w->tensor.layout = w->matrix.layout = (hr_layout){HR_F32, HR_F32, layout.rows, layout.cols};
        float *floats = lend(s, hr_layout_bytes(&w->matrix.layout) + HR_PLANE_SLACK);
        for (size_t row = 0; row < layout.rows; row++)
            hr_decode_row(&stored, row, floats + row * layout.cols);
        w->matrix.plane[HR_CODES] = (uint8_t *)floats;
    }
    for (hr_plane p = 0; s->backend->card && p < hr_types[layout.type].planes; p++) {
        uint8_t *there = lend(s, hr_lifted_span(hr_plane_bytes(&layout, p)));
        s->backend->upload(s->backend, there, stored.plane[p], hr_plane_bytes(&layout, p));
        w->lifted[p] = there;
    }
    check_and_free(&f);
    return w;
}

static const hr_weight *floats(side *s, uint32_t rows, uint32_t cols) {
    return weight(s, (hr_layout){HR_F32, HR_F32, rows, cols});
}

/* Prompts, steps of one or two sessions, and drafts; past the end of a page. */
static const uint32_t history[][3] = {{21, 0, 0},  {1, 1, 0},  {4, 2, 3}, {1, 1, 0}, {4, 0, 3},
                                      {240, 3, 0}, {1, 40, 0}, {1, 1, 0}, {1, 1, 0}, {3, 0, 2}};

#define EACH_STEP(s)                                                                               \
    for (size_t step = 0; step < HR_COUNT(history) &&                                              \
                          (begin(s, history[step][0], history[step][1], history[step][2]), true);  \
         finish(s), step++)

/* ---- Memory -------------------------------------------------------------------------------- */

/* The end of a large loan is zeroed last, and a small move is quick. */
static void zeroing_never_overtakes_a_move(void **state) {
    static side s;
    (void)state;
    trial t = plain_trial();
    open_side(&s, &t, true);
    hr_card *card = s.backend->card;
    uint64_t sent = UINT64_MAX, received = 0;
    uint8_t *last = (uint8_t *)lend(&s, POOL / 2) + POOL / 2 - sizeof sent;
    card->move(card, last, &sent, sizeof sent);
    assert_ok(card->settle(card, &err) &&
                  s.backend->download(s.backend, &received, last, sizeof received, &err),
              err);
    close_side(&s);
    assert_int_equal(received, sent);
}

/* ---- Products ------------------------------------------------------------------------------ */

static void run_products(side *s, const trial *t) {
    hr_layout small = {HR_BF16, HR_F32, 3, t->layout.cols};
    const hr_weight *first = weight(s, t->layout), *second = weight(s, small);
    const hr_weight *norm = floats(s, 1, t->layout.cols);
    for (uint32_t row = 0; row < t->rows; row++)
        s->tokens[row] = (hr_token)(random_bits(&s->seed) % t->layout.rows);
    begin(s, t->rows, 0, 0);
    hr_buffer gate = noise(s, t->rows, t->layout.cols);
    hr_input input = {.rows = noise(s, t->rows, t->layout.cols),
                      .norm = t->variant % 3 == 1 ? norm : NULL,
                      .epsilon = 1e-3F,
                      .gate = t->variant % 3 == 2 ? &gate : NULL,
                      .activation = t->variant % 2 ? HR_GELU : HR_SILU};
    hr_projection list[] = {{first, noise(s, t->rows, t->layout.rows), 0.5F, t->variant % 2},
                            {second, noise(s, t->rows, small.rows), 1, false}};
    s->backend->project(&s->pass, &input, list, HR_COUNT(list));
    s->backend->embed(&s->pass, first, 2, gate);
    show(s, list[0].out), show(s, list[1].out), show(s, gate);
    finish(s);
}

static void every_type_multiplies(void **state) {
    static const uint32_t rows[] = {1, 3, 8, 17, 70, 2};
    (void)state;
    trial t = plain_trial();
    for (hr_type type = 0; type < HR_TYPE_COUNT; type++)
        for (size_t i = 0; i < HR_COUNT(rows); i++, t.variant++) {
            uint32_t block = hr_types[type].block, cols = i % 2 ? 1120 : i ? 299 : 4400;
            t.layout = (hr_layout){type, (hr_type)(t.variant % 3), i % 2 ? 132 : 37,
                                   (uint32_t)hr_round_up(cols, block)};
            t.rows = rows[i];
            compare(run_products, &t,
                    t.rows > HR_DECODE_ROWS  ? HALVES
                    : hr_type_is_float(type) ? FLOATS
                                             : BYTES);
        }
}

static void inputs_wider_than_a_chunk(void **state) {
    (void)state;
    trial t = plain_trial();
    for (t.variant = 0; t.variant < 4; t.variant++) {
        t.layout = (hr_layout){t.variant % 2 ? HR_Q6_K : HR_F16, HR_F32, 21, 23040};
        t.rows = t.variant < 2 ? 1 : 5;
        compare(run_products, &t, t.variant % 2 ? BYTES : FLOATS);
    }
}

/* ---- Rows ---------------------------------------------------------------------------------- */

static void run_rowwise(side *s, const trial *t) {
    enum { WIDTH = 1100, STREAMS = 3, RANK = 24 };
    const hr_weight *gains = floats(s, 1, WIDTH), *gain = floats(s, 1, 1);
    hr_hyper hyper = {floats(s, 1, STREAMS * WIDTH), floats(s, RANK, STREAMS * WIDTH),
                      floats(s, STREAMS * WIDTH, RANK), floats(s, STREAMS, STREAMS * WIDTH),
                      .epsilon = 1e-5F};
    s->pass.batch = (hr_batch){.tokens = s->tokens, .wanted = s->wanted, .rows = t->rows};
    for (uint32_t row = 1; row < t->rows; row += 2)
        s->wanted[s->pass.batch.wanted_count++] = row;
    s->backend->begin(&s->pass);
    hr_buffer x = noise(s, t->rows, WIDTH), y = noise(s, t->rows, WIDTH);
    s->backend->norm(&s->pass, &(hr_norm){x, gains, 1e-5F, true, 0.5F, gain, y});
    s->backend->norm(&s->pass, &(hr_norm){x, gains, 1e-5F, false, 2, NULL, x});
    s->backend->columns(&s->pass, x, 7, y, 300, 500);
    s->backend->cap(&s->pass, y, 0.25F);
    hyper.streams = noise(s, t->rows, STREAMS * WIDTH);
    hyper.out = noise(s, t->rows, WIDTH);
    hyper.shares = noise(s, t->rows, STREAMS);
    s->backend->mix_streams(&s->pass, &hyper);
    s->backend->spread(&s->pass, x, &hyper.shares, hyper.streams);
    show(s, hyper.out), show(s, hyper.streams), show(s, y);
    s->backend->spread(&s->pass, y, NULL, hyper.streams);
    s->backend->keep_wanted(&s->pass, hyper.streams);
    show(s, hyper.streams);
    finish(s);
}

static void rows_and_streams(void **state) {
    (void)state;
    trial t = plain_trial();
    for (t.rows = 1; t.rows < 30; t.rows *= 5)
        compare(run_rowwise, &t, t.rows > HR_DECODE_ROWS ? HALVES : FLOATS);
}

static void run_rings(side *s, const trial *t) {
    const hr_geometry *g = &t->geometry;
    uint32_t wide = g->streams * g->width;
    hr_ngram_features op = {&g->ngram,
                            floats(s, 1, wide),
                            floats(s, 1, wide),
                            floats(s, 1, wide),
                            floats(s, g->ngram.conv, wide),
                            .epsilon = 1e-5F};
    EACH_STEP (s) {
        uint32_t rows = s->pass.batch.rows;
        op.key = noise(s, rows, wide), op.value = noise(s, rows, g->width);
        op.streams = noise(s, rows, wide);
        s->backend->add_ngrams(&s->pass, &op);
        s->backend->hidden_before(&s->pass, op.streams, op.key);
        s->backend->keep_hidden(&s->pass, op.streams, step % 2);
        show(s, op.streams), show(s, op.key);
    }
}

static void ngrams_and_hidden_rows(void **state) {
    (void)state;
    trial t = plain_trial();
    t.geometry.streams = 2;
    t.geometry.ngram = (hr_ngram_shape){.order = 3, .conv = 4};
    t.options.hidden_width = t.geometry.streams * t.geometry.width;
    compare(run_rings, &t, FLOATS);
}

static void run_shortlist(side *s, const trial *t) {
    const hr_weight *head = floats(s, HR_COMMON_TOKENS + 300, 16);
    hr_token others[300];
    hr_guessed guesses[HR_HEAD_ROWS];
    for (size_t i = 0; i < HR_COUNT(others); i++)
        others[i] = (hr_token)(HR_COMMON_TOKENS + i);
    begin(s, t->rows, 0, 0);
    hr_shortlist op = {{.rows = noise(s, t->rows, 16)}, head, others, HR_COUNT(others), guesses};
    s->backend->likeliest(&s->pass, &op);
    float seen[2 * HR_HEAD_ROWS];
    for (size_t row = 0; row < t->rows; row++) {
        seen[2 * row] = (float)(guesses[row].token % 97);
        seen[2 * row + 1] = 1e4F * guesses[row].probability;
    }
    s->backend->upload(s->backend, op.input.rows.address, seen, sizeof(float) * 2 * t->rows);
    show(s, (hr_buffer){op.input.rows.address, t->rows, 2});
    finish(s);
}

static void the_likeliest_token(void **state) {
    (void)state;
    trial t = plain_trial();
    t.rows = 3;
    compare(run_shortlist, &t, 1e-3); /* the CPU leaves the least likely out of its sum */
}

static void sifting_keeps_the_largest(void **state) {
    static const uint32_t widths[] = {100, 3001, 140000};
    static side s;
    (void)state;
    trial t = plain_trial();
    open_side(&s, &t, true);
    for (const uint32_t *width = widths; width < widths + HR_COUNT(widths); width++) {
        begin(&s, 2, 0, 0);
        hr_buffer logits = noise(&s, 2, *width);
        s.shown_count = 0;
        show(&s, logits);
        size_t count = (size_t)hr_sift_groups(*width) * HR_SIFT_DEPTH;
        const hr_logprob *got = s.backend->sift(&s.pass, logits);
        for (size_t row = 0; row < logits.rows; row++, got += count) {
            hr_logprob *wanted = plain_sift(s.shown + row * *width, *width);
            for (size_t i = 0; i < count; i++) {
                assert_true(got[i].value == wanted[i].value);
                if (wanted[i].value > -INFINITY) assert_int_equal(got[i].token, wanted[i].token);
            }
            free(wanted);
        }
        finish(&s);
    }
    close_side(&s);
    free(s.shown);
}

/* ---- Mixers -------------------------------------------------------------------------------- */

static void run_attention(side *s, const trial *t) {
    const hr_geometry *g = &t->geometry;
    const hr_attention_shape *shape = hr_attention_of(g, 0);
    uint32_t size = shape->head_size;
    hr_attention op = {
        shape, floats(s, 1, size),      floats(s, 1, size),
        1e-5F, .gated = t->variant % 2, .norm_values = !g->index.heads && t->variant % 3};
    hr_indexer indexer = {.shape = &g->index};
    if (g->index.heads) {
        indexer.q_norm = floats(s, 1, g->index.head_size);
        indexer.k_norm = floats(s, 1, g->index.head_size);
        op.indexer = &indexer;
    }
    EACH_STEP (s) {
        uint32_t rows = s->pass.batch.rows;
        op.q = noise(s, rows, shape->heads * size * (1 + op.gated));
        op.k = noise(s, rows, shape->kv_heads * size),
        op.v = noise(s, rows, shape->kv_heads * size);
        op.out = noise(s, rows, shape->heads * size);
        if (op.indexer) {
            indexer.q = noise(s, rows, g->index.heads * g->index.head_size);
            indexer.k = noise(s, rows, g->index.head_size);
        }
        (op.indexer ? s->backend->attend_sparse : s->backend->attend)(&s->pass, &op);
        show(s, op.out);
    }
}

static trial attention_trial(uint32_t heads, uint32_t kv_heads, uint32_t size, uint32_t window) {
    trial t = plain_trial();
    hr_attention_shape shape = {
        heads,     kv_heads,         size, window, 3 / sqrtf((float)size), size / 4 * 2,
        heads % 2, .rope_gain = 1.1F};
    for (size_t i = 0; i < shape.rope_size / 2; i++)
        shape.rope_frequency[i] = powf(1e4F, -2 * (float)i / (float)shape.rope_size);
    t.geometry.layers = 1;
    t.geometry.experts = 0;
    t.geometry.attention = t.geometry.sliding = shape;
    t.geometry.mixer[0] = window ? HR_MIXER_SLIDING : HR_MIXER_ATTENTION;
    t.variant = t.layout.cols = size + heads;
    return t;
}

static void attention_of_any_shape(void **state) {
    static const uint32_t shapes[][4] = {{6, 2, 20, 0},    {3, 3, 64, 10}, {12, 1, 128, 0},
                                         {2, 1, 256, 240}, {1, 1, 512, 0}, {4, 2, 72, 250}};
    (void)state;
    for (size_t i = 0; i < 2 * HR_COUNT(shapes); i++) {
        const uint32_t *shape = shapes[i / 2];
        trial t = attention_trial(shape[0], shape[1], shape[2], shape[3]);
        t.options.kv.keys = t.options.kv.values = i % 2 ? HR_KV_F16 : HR_KV_F32;
        compare(run_attention, &t, i % 2 ? HALVES : FLOATS);
    }
}

/* The scalar kernel reads codes exactly, but a value near the edge of two levels may take either.
 */
static void attention_to_codes(void **state) {
    (void)state;
    for (hr_kv_type type = HR_KV_Q8; type < HR_KV_TYPES; type++) {
        trial t = attention_trial(4, 2, type == HR_KV_TQ4 ? 256 : 64, type == HR_KV_TQ3 ? 40 : 0);
        t.options.kv = (hr_kv_types){type == HR_KV_TQ2 ? HR_KV_F16 : type, type};
        compare(run_attention, &t, BYTES);
    }
}

static void sparse_attention(void **state) {
    (void)state;
    for (uint32_t block = 2; block <= 8; block *= 2) {
        trial t = attention_trial(4, 2, 32, 0);
        t.geometry.index = (hr_index_shape){block == 2 ? 5 : 2, 24, block, 48 / block};
        t.options.kv.keys = t.options.kv.values = block == 8 ? HR_KV_F16 : HR_KV_F32;
        compare(run_attention, &t, block == 8 ? HALVES : FLOATS);
    }
}

static void run_delta(side *s, const trial *t) {
    const hr_delta_shape *shape = &t->geometry.delta;
    uint32_t values = shape->value_heads * shape->value_size;
    uint32_t channels = 2 * shape->key_heads * shape->key_size + values;
    hr_delta op = {shape,
                   floats(s, shape->conv, channels),
                   floats(s, 1, shape->value_heads),
                   floats(s, 1, shape->value_heads),
                   floats(s, 1, shape->value_size),
                   .epsilon = 1e-5F};
    float rates[HR_MAX_HEADS];
    for (size_t i = 0; i < shape->value_heads; i++)
        rates[i] = -0.02F * (float)(1 + 9 * i);
    s->backend->upload(s->backend,
                       (void *)(s->backend->card ? op.decay->lifted : op.decay->matrix.plane)[0],
                       rates, shape->value_heads * sizeof *rates);
    EACH_STEP (s) {
        uint32_t rows = s->pass.batch.rows;
        op.qkv = noise(s, rows, channels), op.z = noise(s, rows, values);
        op.alpha = noise(s, rows, shape->value_heads), op.beta = noise(s, rows, shape->value_heads);
        op.out = noise(s, rows, values);
        s->backend->delta(&s->pass, &op);
        show(s, op.out);
    }
}

static void the_delta_net(void **state) {
    static const hr_delta_shape shapes[] = {{2, 4, 12, 20, 2, true, true},
                                            {1, 2, 128, 128, 4, false, false},
                                            {1, 1, 160, 40, 8, false, true}};
    (void)state;
    trial t = plain_trial();
    t.geometry.layers = 1;
    t.geometry.mixer[0] = HR_MIXER_DELTA;
    for (; t.variant < HR_COUNT(shapes); t.variant++) {
        t.geometry.delta = shapes[t.variant];
        compare(run_delta, &t, t.geometry.delta.key_size > 128 ? FLOATS : HALVES); /* in chunks */
    }
}

/* ---- Experts ------------------------------------------------------------------------------- */

static void run_experts(side *s, const trial *t) {
    const hr_geometry *g = hr_catalogue_geometry(catalogue);
    const hr_weight *shared[] = {floats(s, 10, g->width), floats(s, 10, g->width),
                                 floats(s, g->width, 10)};
    hr_experts op = {.count = g->experts,
                     .activation = t->variant % 2 ? HR_GELU : HR_SILU,
                     .shared = t->variant % 2 ? NULL : shared,
                     .scale = 0.5F,
                     .overwrite = t->variant % 2};
    for (int pass = 0; pass < 6; pass++) {
        begin(s, t->rows, 0, 0);
        for (op.layer = 0; op.layer < g->layers; op.layer++) {
            op.input.rows = noise(s, t->rows, g->width), op.out = noise(s, t->rows, g->width);
            op.shared_gate = noise(s, t->rows, 1);
            op.routes =
                (hr_routes){noise(s, t->rows, g->experts_used), noise(s, t->rows, g->experts_used)};
            s->backend->route(&s->pass, op.layer, noise(s, t->rows, g->experts), pass % 2,
                              op.routes);
            s->backend->experts(&s->pass, &op);
            if (op.layer % 2) show(s, op.out), show(s, op.routes.weights);
        }
        finish(s);
    }
}

static void experts_in_each_tier(void **state) {
    static const uint32_t rows[] = {1, 5, 90};
    (void)state;
    trial t = plain_trial();
    for (size_t i = 0; i < t.geometry.layers; i++)
        t.geometry.mixer[i] = HR_MIXER_DELTA; /* which takes no pages */
    for (; t.variant < 4 * HR_COUNT(rows); t.variant++) {
        t.rows = rows[t.variant % HR_COUNT(rows)];
        t.options.misses = (hr_misses)(t.variant / HR_COUNT(rows) % 3);
        t.card_experts = t.variant < 3 * HR_COUNT(rows) ? 96 * HR_KIB : 0;
        compare(run_experts, &t, t.rows > HR_DECODE_ROWS ? HALVES : FLOATS);
    }
}

int main(int count, char **words) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(zeroing_never_overtakes_a_move),
        cmocka_unit_test(every_type_multiplies),
        cmocka_unit_test(inputs_wider_than_a_chunk),
        cmocka_unit_test(rows_and_streams),
        cmocka_unit_test(ngrams_and_hidden_rows),
        cmocka_unit_test(the_likeliest_token),
        cmocka_unit_test(attention_of_any_shape),
        cmocka_unit_test(attention_to_codes),
        cmocka_unit_test(sparse_attention),
        cmocka_unit_test(the_delta_net),
        cmocka_unit_test(experts_in_each_tier),
        cmocka_unit_test(sifting_keeps_the_largest),
    };
    if (count > 1) cmocka_set_test_filter(words[1]);
    source = hr_source_open(FIXTURES "/models/qwen3_5_moe/model.gguf", &err);
    if (!source || !(catalogue = hr_catalogue_open(source, &err))) return 1;
    hr_geometry dense = *hr_catalogue_geometry(catalogue);
    dense.experts = 0;
    hr_backend *probe = hr_cuda_backend(&dense, NULL, &(hr_backend_options){.threads = 1}, &err);
    if (probe)
        probe->destroy(probe);
    else
        print_message("%s\n", err.message);
    int status = probe ? cmocka_run_group_tests(tests, NULL, NULL) : SKIPPED;
    hr_catalogue_close(catalogue);
    hr_source_close(source);
    return status;
}
