/* Sparse attention against its definition in doubles, deeper than any fixture goes. `--time` prints
 * what a token's attention costs at two depths, in Qwen3.8-Flash-Next's 12 layers on one thread. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu.h"
#include "base/pages.h"
#include "unit.h"

enum { CHUNK = 256, WORKSPACE = 8 << 20 };

/* Without norms or RoPE, so that the definition stays short. */
typedef struct rig {
    hr_geometry g;
    hr_backend *backend;
    hr_state state;
    uint8_t *workspace;
    hr_attention op;
    hr_indexer indexer;
} rig;

static hr_buffer new_buffer(uint32_t width) {
    float *values = calloc((size_t)CHUNK * width, sizeof *values);
    return (hr_buffer){(uint8_t *)values, CHUNK, width};
}

static void open_rig(rig *r, hr_backend_options options, uint32_t depth) {
    const hr_attention_shape *a = &r->g.attention;
    r->backend = hr_cpu_backend(&r->g, NULL, &options, NULL);
    r->state.page_count = hr_div_up(depth, HR_PAGE);
    r->state.pages = calloc(r->state.page_count, sizeof *r->state.pages);
    for (size_t i = 0; i < r->state.page_count; i++)
        r->state.pages[i] = hr_pages_map(r->backend->state.page_bytes, NULL);
    r->workspace = hr_pages_map(WORKSPACE, NULL);
    r->indexer = (hr_indexer){&r->g.index, .q = new_buffer(r->g.index.heads * r->g.index.head_size),
                              .k = new_buffer(r->g.index.head_size)};
    r->op = (hr_attention){.shape = a, .indexer = &r->indexer};
    r->op.q = new_buffer(a->heads * a->head_size);
    r->op.out = new_buffer(a->heads * a->head_size);
    r->op.k = new_buffer(a->kv_heads * a->head_size);
    r->op.v = new_buffer(a->kv_heads * a->head_size);
}

static void close_rig(rig *r) {
    const hr_buffer all[] = {r->op.q, r->op.k, r->op.v, r->op.out, r->indexer.q, r->indexer.k};
    for (size_t i = 0; i < HR_COUNT(all); i++)
        free(all[i].address);
    for (size_t i = 0; i < r->state.page_count; i++)
        hr_pages_unmap(r->state.pages[i], r->backend->state.page_bytes);
    free(r->state.pages);
    hr_pages_unmap(r->workspace, WORKSPACE);
    r->backend->destroy(r->backend);
}

typedef enum input { Q, K, V, INDEX_Q, INDEX_K } input;

/* Whole numbers of eighths: f16 holds them and their means, and the index's scores are exact. */
static float value_of(input which, uint64_t position, uint64_t column) {
    uint64_t seed = (position * 8192 + column) * 8 + which;
    seed = (seed ^ seed >> 13) * 0x9e3779b97f4a7c15U;
    seed ^= seed >> 32;
    return (float)((int)(random_bits(&seed) % 17) - 8) / 8;
}

static void fill(rig *r, uint32_t position, uint32_t rows) {
    const hr_buffer all[] = {r->op.q, r->op.k, r->op.v, r->indexer.q, r->indexer.k};
    for (input which = Q; which <= INDEX_K; which++)
        for (size_t i = 0; i < (size_t)rows * all[which].width; i++)
            hr_row(all[which], 0)[i] =
                value_of(which, position + i / all[which].width, i % all[which].width);
}

static void run(rig *r, uint32_t layer, uint32_t position, uint32_t rows, bool only_appends) {
    hr_run one = {.state = &r->state, .rows = rows, .position = position};
    hr_pass pass = {
        r->backend, {.runs = &one, .rows = rows, .run_count = 1}, .workspace = r->workspace};
    r->op.layer = layer;
    r->op.q.rows = rows;
    r->op.only_appends = only_appends;
    r->backend->attend_sparse(&pass, &r->op); /* NOLINT(clang-analyzer-core.NullDereference) */
    assert_true(pass.peak <= WORKSPACE);
}

/* ---- The definition ------------------------------------------------------------------------ */

typedef struct scored {
    double score;
    uint32_t block;
} scored;

static int best_first(const void *left, const void *right) {
    const scored *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score)
                                : (a->block > b->block) - (a->block < b->block);
}

static size_t list_positions(const hr_index_shape *index, uint32_t position, uint32_t *out) {
    uint32_t blocks = (position + 1) / index->block;
    scored *all = calloc(blocks + 1, sizeof *all);
    for (uint32_t b = 0; b < blocks; b++) {
        double key[HR_MAX_HEAD_SIZE] = {0};
        for (size_t i = 0; i < (size_t)index->block * index->head_size; i++)
            key[i / index->block] +=
                value_of(INDEX_K, (size_t)b * index->block + i % index->block, i / index->block);
        all[b].block = b;
        for (size_t head = 0; head < index->heads; head++) {
            double sum = 0;
            for (size_t d = 0; d < index->head_size; d++)
                sum += key[d] * value_of(INDEX_Q, position, head * index->head_size + d);
            all[b].score += fmax(sum, 0);
        }
    }
    qsort(all, blocks, sizeof *all, best_first);
    size_t count = 0;
    for (; count < (size_t)HR_MIN(blocks, index->kept_blocks) * index->block; count++)
        out[count] = (size_t)all[count / index->block].block * index->block + count % index->block;
    for (uint32_t at = blocks * index->block; at <= position; at++)
        out[count++] = at;
    free(all);
    return count;
}

static void assert_row(const rig *r, uint32_t position, const float *got) {
    const hr_attention_shape *a = &r->g.attention;
    uint32_t seen[2 * HR_PAGE];
    size_t count = list_positions(&r->g.index, position, seen), size = a->head_size;
    for (size_t head = 0; head < a->heads; head++) {
        size_t column = head / (a->heads / a->kv_heads) * size;
        double sum = 0, want[HR_MAX_HEAD_SIZE] = {0};
        for (size_t i = 0; i < count; i++) {
            double score = 0;
            for (size_t d = 0; d < size; d++)
                score += value_of(Q, position, head * size + d) * value_of(K, seen[i], column + d);
            double weight = exp(score * a->scale);
            sum += weight;
            for (size_t d = 0; d < size; d++)
                want[d] += weight * value_of(V, seen[i], column + d);
        }
        for (size_t d = 0; d < size; d++)
            assert_true(fabs(got[head * size + d] - want[d] / sum) < 5e-6);
    }
}

/* More heads than a kernel takes at once, more positions than a part, and at the greatest depth
 * more blocks than are scored at once. Many scores are equal. */
static void check(const char *isa, hr_kv_type type) {
    enum { ROWS = 19 };
    static const uint32_t depths[] = {0, CHUNK, 129 * CHUNK};
    rig r = {.g = {.layers = 1, .attention = {26, 2, 10, .scale = 0.5F}, .index = {5, 3, 2, 131}}};
    open_rig(&r, (hr_backend_options){isa, 3, .kv = {type, type}}, 130 * CHUNK);
    for (uint32_t i = 0, at = 0; i < HR_COUNT(depths); i++) {
        for (; at < depths[i]; at += CHUNK) {
            fill(&r, at, CHUNK);
            run(&r, 0, at, CHUNK, true);
        }
        fill(&r, at, ROWS);
        run(&r, 0, at, ROWS, false);
        for (uint32_t row = ROWS; row >= 3; row -= 3) {
            assert_row(&r, at + row - 1, hr_row(r.op.out, row - 1));
            fill(&r, at + row - 1, 1);
            run(&r, 0, at + row - 1, 1, false);
            assert_memory_equal(hr_row(r.op.out, 0), hr_row(r.op.out, row - 1),
                                r.op.out.width * sizeof(float));
        }
    }
    close_rig(&r);
}

static void it_attends_to_the_best_blocks(void **state) {
    hr_kernels kernels;
    assert_true(hr_kernels_init(&kernels, *state, NULL));
    if (strcmp(kernels.name, *state) != 0) skip();
    check(*state, HR_KV_F16);
    check(*state, HR_KV_F32);
}

/* ---- Timing -------------------------------------------------------------------------------- */

/* A token's other weights would sweep the caches, and so does `filler`. */
static double time_token(rig *r, uint32_t depth, uint8_t *filler, size_t bytes) {
    double best = INFINITY;
    for (uint32_t token = depth; token < depth + 12; token++) {
        memset(filler, (int)token, bytes);
        fill(r, token, 1);
        double start = hr_now();
        for (uint32_t layer = 0; layer < r->g.layers; layer++)
            run(r, layer, token, 1, false);
        best = fmin(best, hr_now() - start);
    }
    printf("depth %5u: %.2f ms a token\n", depth, 1e3 * best);
    return best;
}

static int time_depths(void) {
    enum { NEAR = 4096, FAR = 65536, FILLER = 256 << 20 };
    static rig r = {
        .g = {.layers = 12, .attention = {24, 2, 256, .scale = 1}, .index = {4, 128, 4, 512}}};
    open_rig(&r, (hr_backend_options){.threads = 1}, FAR + CHUNK);
    fill(&r, 0, CHUNK);
    for (uint32_t at = 0; at < FAR; at += CHUNK) {
        for (size_t i = 0; i < (size_t)CHUNK * r.indexer.k.width; i++)
            hr_row(r.indexer.k, 0)[i] = value_of(INDEX_K, at, i) + value_of(K, at, i) / 9;
        run(&r, 0, at, CHUNK, true);
        uint8_t *page = r.state.pages[at / HR_PAGE];
        for (uint32_t layer = 1; layer < r.g.layers; layer++)
            memcpy(page + r.backend->state.offset[layer], page, r.backend->state.offset[1]);
    }
    uint8_t *filler = hr_pages_map(FILLER, NULL);
    double far = time_token(&r, FAR, filler, FILLER), near = time_token(&r, NEAR, filler, FILLER);
    printf("%s: %.2f times as much\n", r.backend->isa, far / near);
    hr_pages_unmap(filler, FILLER);
    close_rig(&r);
    return 0;
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "--time") == 0) return time_depths();
    int failed = 0;
    for (size_t i = 0; hr_isa_name(i); i++) {
        const struct CMUnitTest tests[] = {
            cmocka_unit_test_prestate(it_attends_to_the_best_blocks, (void *)hr_isa_name(i))};
        failed += cmocka_run_group_tests_name(hr_isa_name(i), tests, NULL, NULL);
    }
    return failed != 0;
}
