/* Products of many inputs on Intel's AMX, for the types whose blocks have scales for groups.
 *
 * AMX cannot scale in the middle of a sum, so each code is multiplied by its group's scale first.
 * That takes 16 bits: the low bytes and the high bytes go through AMX apart, and their sums are put
 * together. The integers are the same as in any other kernel, and so are the results' bits.
 */
#include "backend/cpu/simd/tile.h"

enum {
    HEIGHT = 16,       /* of an AMX register: inputs, or words of codes */
    LEAST_INPUTS = 16, /* for fewer, scaling the codes costs more than AMX saves */
    WORDS = HR_MAX_BLOCK / 4,
    STEPS = WORDS / HEIGHT,
    LOW = 0,
    HIGH = 1,
};
_Static_assert(PANEL_TILES == 2, "four registers hold the sums");

typedef struct scaled_block {
    vi unpacked[PANEL_TILES][MOST_HEAD + WORDS];
    vi bytes[PANEL_TILES][2][WORDS];
} scaled_block;

typedef vi packed_inputs[STEPS][HEIGHT];
typedef vi block_sums[PANEL_TILES][2][HEIGHT];

/* The compiler does not know that AMX's loads and stores touch memory. */
#define MEMORY_BARRIER() __asm__ volatile("" ::: "memory")

static void configure(void) {
    struct {
        uint8_t palette, first_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1};
    for (size_t i = 0; i < 8; i++) {
        shapes.row_bytes[i] = sizeof(vi);
        shapes.rows[i] = HEIGHT;
    }
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

static void scale_codes(format f, const vi *unpacked, vi bytes[2][WORDS]) {
    const __mmask64 odd_bytes = 0xaaaaaaaaaaaaaaaa;
    const vi *codes = unpacked + codes_at(f);
    for (int word = 0; word < WORDS; word += 4) {
        vi16 scale = (vi16)pick_bytes(
            (vu)unpacked[BLOCK_SCALES + (word >> (f.group == 16 ? 2 : 3))], 0, 1, 0, 1);
        vi16 offset = scale * (int16_t)f.zero;
        UNROLL
        for (int i = word; i < word + 4; i++) {
            __m512i even = (__m512i)(((vi16)codes[i] & 0xff) * scale - offset);
            __m512i odd = (__m512i)((vi16)_mm512_srli_epi16((__m512i)codes[i], 8) * scale - offset);
            bytes[LOW][i] = (vi)_mm512_mask_blend_epi8(odd_bytes, even, _mm512_slli_epi16(odd, 8));
            bytes[HIGH][i] = (vi)_mm512_mask_blend_epi8(odd_bytes, _mm512_srli_epi16(even, 8), odd);
        }
    }
}

/* Inputs lie anywhere, and AMX wants one stride. The rows past `count` keep harmless old bytes. */
static void pack(const uint8_t *const *inputs, size_t count, size_t offset, packed_inputs packed) {
    for (size_t i = 0; i < count; i++) {
        const uint8_t *values = inputs[i] + offset + hr_record_head(HR_MAX_BLOCK);
        UNROLL
        for (size_t step = 0; step < STEPS; step++)
            packed[step][i] = (vi)load(values + step * sizeof(vi));
    }
}

/* Registers 0 to 3 take the sums, 4 the inputs, and 5 to 7 the codes. */
static void start_sums(const scaled_block *block, packed_inputs packed) {
    MEMORY_BARRIER();
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (size_t step = 0; step < STEPS; step++) {
        _tile_loadd(4, packed[step], sizeof(vi));
        _tile_loadd(5, &block->bytes[0][LOW][step * HEIGHT], sizeof(vi));
        _tile_dpbsud(0, 4, 5);
        _tile_loadd(6, &block->bytes[0][HIGH][step * HEIGHT], sizeof(vi));
        _tile_dpbssd(1, 4, 6);
        _tile_loadd(7, &block->bytes[1][LOW][step * HEIGHT], sizeof(vi));
        _tile_dpbsud(2, 4, 7);
        _tile_loadd(5, &block->bytes[1][HIGH][step * HEIGHT], sizeof(vi));
        _tile_dpbssd(3, 4, 5);
    }
    MEMORY_BARRIER();
}

static void store_sums(block_sums sums) {
    MEMORY_BARRIER();
    _tile_stored(0, sums[0][LOW], sizeof(vi));
    _tile_stored(1, sums[0][HIGH], sizeof(vi));
    _tile_stored(2, sums[1][LOW], sizeof(vi));
    _tile_stored(3, sums[1][HIGH], sizeof(vi));
    MEMORY_BARRIER();
}

typedef struct band {
    const hr_product *job;
    format f;
    size_t offset; /* of the block's record in each input */
    scaled_block block;
    block_sums sums;
    vf totals[HR_PRODUCT_INPUTS][PANEL_TILES];
} band;

INLINE void add_sums_as(format f, band *b, size_t first) {
    for (size_t i = 0; i < HR_MIN(b->job->input_count - first, HEIGHT); i++) {
        UNROLL
        for (size_t t = 0; t < PANEL_TILES; t++)
            b->totals[first + i][t] = add_block(
                f, b->totals[first + i][t], b->sums[t][LOW][i] + 256 * b->sums[t][HIGH][i],
                b->block.unpacked[t], b->job->inputs[first + i] + b->offset);
    }
}

/* The zero point went with the scaling, so only the minimums tell the types apart. */
static void add_sums(band *b, size_t first) {
    if (!b->f.has_min)
        add_sums_as((format){.block = HR_MAX_BLOCK}, b, first);
    else if (b->f.group == 16)
        add_sums_as((format){.block = HR_MAX_BLOCK, .group = 16, .has_min = true}, b, first);
    else
        add_sums_as((format){.block = HR_MAX_BLOCK, .group = 32, .has_min = true}, b, first);
}

/* While AMX works on one group of inputs, the vector units finish the last and pack the next. */
static void multiply_block(band *b, forerunner *ahead) {
    const hr_product *job = b->job;
    packed_inputs packed[2];
    size_t first = 0;
    pack(job->inputs, HR_MIN(job->input_count, HEIGHT), b->offset, packed[0]);
    for (size_t turn = 0; first < job->input_count; first += HEIGHT, turn ^= 1) {
        size_t next = HR_MIN(first + HEIGHT, job->input_count);
        start_sums(&b->block, packed[turn]);
        run_ahead(ahead);
        if (first) add_sums(b, first - HEIGHT);
        pack(job->inputs + next, HR_MIN(job->input_count - next, HEIGHT), b->offset,
             packed[turn ^ 1]);
        store_sums(b->sums);
    }
    add_sums(b, first - HEIGHT);
}

static void multiply_band(const type_code *code, const hr_product *job, size_t row) {
    const hr_layout *layout = &job->matrix->layout;
    size_t stride = hr_row_bytes(layout, HR_CODES), bytes = (size_t)code->f.bytes;
    const uint8_t *at = job->matrix->plane[HR_CODES] + (job->first_row + row) * stride;
    forerunner ahead = {at + PANEL_ROWS * stride, stride,
                        hr_div_up(bytes, 2 + hr_div_up(job->input_count, HEIGHT)), 0, 0};
    band b;
    b.job = job;
    b.f = code->f;
    memset(b.totals, 0, job->input_count * sizeof *b.totals);
    for (size_t column = 0; column < layout->cols; column += HR_MAX_BLOCK, at += bytes) {
        b.offset = hr_form_bytes((hr_form){HR_MAX_BLOCK, 1}, column);
        for (size_t t = 0; t < PANEL_TILES; t++) {
            run_ahead(&ahead);
            code->unpack(&(tile){.at = at + t * LANES * stride, .stride = stride},
                         b.block.unpacked[t]);
            scale_codes(b.f, b.block.unpacked[t], b.block.bytes[t]);
        }
        multiply_block(&b, &ahead);
    }
    for (size_t i = 0; i < job->input_count; i++)
        memcpy(job->out + i * job->out_stride + row, b.totals[i], sizeof *b.totals);
}

static void product(const hr_kernels *kernels, const hr_product *job) {
    size_t row = 0;
    if (job->input_count >= LEAST_INPUTS) {
        configure();
        for (; row + PANEL_ROWS <= job->rows; row += PANEL_ROWS)
            multiply_band(kernels->type_code[job->matrix->layout.type], job, row);
        _tile_release();
    }
    hr_product rest = *job;
    rest.first_row += row;
    rest.rows -= row;
    rest.out += row;
    if (rest.rows) hr_avx512_integer_product(kernels, &rest);
}

void hr_amx_kernels(hr_kernels *kernels) {
    for (hr_type type = 0; type < HR_TYPE_COUNT; type++)
        if (kernels->type_code[type] && kernels->type_code[type]->f.group)
            kernels->product[type] = product;
}
