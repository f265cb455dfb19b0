/* The resize is torchvision's for 8-bit pictures, bit for bit: bicubic with antialiasing, weights
 * of 16 bits, first along the upright rows and then along the columns, rounding after each. */
#include "media/picture.h"

#include <math.h>
#include <string.h>

enum { RGB = 3, MAX_SIDE = 65535, MAX_PRECISION = 22, ALIGNMENT = 64 };

/* The pixels of a stored row or column that one resized pixel is made of. */
typedef struct span {
    uint32_t first, count;
} span;

typedef struct axis {
    uint32_t from, to; /* pixels */
    bool mirrored;     /* it is stored backwards */
    uint32_t taps;     /* no span is longer */
    int precision;     /* bits after the weights' point */
    span *spans;       /* [to] */
    int16_t *weights;  /* [to][taps] */
} axis;

struct hr_resizer {
    const hr_media *media;
    axis across, down; /* as stored */
    uint32_t taken, made;
    size_t ring_width; /* bytes */
    uint8_t *ring;     /* the last down.taps rows */
    int32_t *sums;     /* [ring_width] */
    uint8_t *blended;  /* [ring_width] */
    uint8_t *finished; /* [across.to][RGB] */
    float *features;
};

/* ---- Weights ------------------------------------------------------------------------------- */

/* Keys' kernel, with a = -1/2. */
static double cubic(double x) {
    x = fabs(x);
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

static axis make_axis(uint32_t from, uint32_t to, bool mirrored) {
    uint32_t reach = (uint32_t)ceil(2 * fmax((double)from / to, 1));
    return (axis){.from = from, .to = to, .mirrored = mirrored, .taps = 2 * reach + 1};
}

typedef struct kernel {
    span span;
    double centre, squeeze, total;
} kernel;

static double kernel_at(const kernel *k, uint32_t tap) {
    return cubic((k->span.first + tap - k->centre + 0.5) * k->squeeze) / k->total;
}

static kernel kernel_of(const axis *a, uint32_t pixel) {
    double scale = (double)a->from / a->to, stretch = fmax(scale, 1), total = 0;
    kernel k = {.centre = scale * (pixel + 0.5), .squeeze = 1 / stretch, .total = 1};
    k.span.first = (uint32_t)fmax(k.centre - 2 * stretch + 0.5, 0);
    k.span.count = (uint32_t)fmin(k.centre + 2 * stretch + 0.5, a->from) - k.span.first;
    for (uint32_t tap = 0; tap < k.span.count; tap++)
        total += kernel_at(&k, tap);
    k.total = total;
    return k;
}

static void weigh(axis *a) {
    double largest = 0;
    for (uint32_t pixel = 0; pixel < a->to; pixel++) {
        kernel k = kernel_of(a, pixel);
        for (uint32_t tap = 0; tap < k.span.count; tap++)
            largest = fmax(largest, kernel_at(&k, tap));
    }
    while (a->precision < MAX_PRECISION && lround(ldexp(largest, a->precision + 1)) <= INT16_MAX)
        a->precision++;

    for (uint32_t pixel = 0; pixel < a->to; pixel++) {
        kernel k = kernel_of(a, a->mirrored ? a->to - 1 - pixel : pixel);
        span s = k.span;
        for (uint32_t tap = 0; tap < s.count; tap++) {
            double weight = kernel_at(&k, a->mirrored ? s.count - 1 - tap : tap);
            a->weights[(size_t)pixel * a->taps + tap] =
                (int16_t)lround(ldexp(weight, a->precision));
        }
        if (a->mirrored) s.first = a->from - s.first - s.count;
        a->spans[pixel] = s;
    }
}

/* ---- Rows ---------------------------------------------------------------------------------- */

static uint8_t to_byte(int32_t sum, int precision) {
    int32_t value = (sum + (1 << (precision - 1))) >> precision;
    return (uint8_t)HR_MIN(HR_MAX(value, 0), 255);
}

static void resize_across(const axis *a, const uint8_t *row, uint8_t *out) {
    for (uint32_t pixel = 0; pixel < a->to; pixel++, out += RGB) {
        const int16_t *weights = a->weights + (size_t)pixel * a->taps;
        const uint8_t *in = row + (size_t)a->spans[pixel].first * RGB;
        int32_t red = 0, green = 0, blue = 0;
        for (uint32_t tap = 0; tap < a->spans[pixel].count; tap++, in += RGB) {
            red += weights[tap] * in[0];
            green += weights[tap] * in[1];
            blue += weights[tap] * in[2];
        }
        out[0] = to_byte(red, a->precision);
        out[1] = to_byte(green, a->precision);
        out[2] = to_byte(blue, a->precision);
    }
}

static uint8_t *ring_row(const hr_resizer *r, uint32_t row) {
    return r->ring + row % r->down.taps * r->ring_width;
}

static void resize_down(const hr_resizer *r, uint32_t row, uint8_t *restrict out) {
    span s = r->down.spans[row];
    size_t width = r->ring_width;
    int32_t *restrict sums = memset(r->sums, 0, width * sizeof *sums);
    for (uint32_t tap = 0; tap < s.count; tap++) {
        int16_t weight = r->down.weights[(size_t)row * r->down.taps + tap];
        const uint8_t *in = ring_row(r, s.first + tap);
        for (size_t i = 0; i < width; i++)
            sums[i] += weight * in[i];
    }
    for (size_t i = 0; i < width; i++)
        out[i] = to_byte(sums[i], r->down.precision);
}

static void put_in_patches(const hr_resizer *r, uint32_t row) {
    const hr_media *media = r->media;
    size_t patch = media->settings.patch, down = r->down.mirrored ? r->down.to - 1 - row : row;
    bool sideways = hr_picture_is_sideways(media);
    for (size_t pixel = 0; pixel < r->across.to; pixel++) {
        size_t across = r->across.mirrored ? r->across.to - 1 - pixel : pixel;
        size_t x = sideways ? down : across, y = sideways ? across : down;
        float *out = r->features +
                     (y / patch * media->patch_columns + x / patch) * media->row_width +
                     (y % patch * patch + x % patch) * RGB;
        for (size_t c = 0; c < RGB; c++)
            out[c] = (float)r->finished[pixel * RGB + c] * (1.0f / 255);
    }
}

static void lay_on_white(uint8_t *row, size_t width) {
    for (size_t x = 0; x < width; x++) {
        uint32_t alpha = row[4 * x + RGB];
        for (size_t c = 0; c < RGB; c++)
            row[RGB * x + c] =
                (uint8_t)((row[4 * x + c] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
}

void hr_resizer_take(hr_resizer *r, uint8_t *row, uint32_t channels) {
    bool sideways = hr_picture_is_sideways(r->media);
    if (channels > RGB) lay_on_white(row, r->across.from);
    if (sideways)
        memcpy(ring_row(r, r->taken), row, r->ring_width);
    else
        resize_across(&r->across, row, ring_row(r, r->taken));
    r->taken++;

    for (; r->made < r->down.to; r->made++) {
        span s = r->down.spans[r->made];
        if (s.first + s.count > r->taken) return;
        resize_down(r, r->made, sideways ? r->blended : r->finished);
        if (sideways) resize_across(&r->across, r->blended, r->finished);
        put_in_patches(r, r->made);
    }
}

/* ---- The whole ----------------------------------------------------------------------------- */

static void *carve(uint8_t *scratch, size_t *used, size_t bytes) {
    void *piece = scratch ? scratch + *used : NULL;
    *used += hr_round_up(bytes, ALIGNMENT);
    return piece;
}

/* Returns the bytes of `scratch` that it took. Without any it only measures. */
static size_t lay_out(hr_resizer *r, const hr_media *media, uint8_t *scratch) {
    /* One bit for each of EXIF's orientations. */
    const uint32_t rows_backwards = 1 << 2 | 1 << 3 | 1 << 7 | 1 << 8;
    const uint32_t columns_backwards = 1 << 3 | 1 << 4 | 1 << 6 | 1 << 7;
    bool sideways = hr_picture_is_sideways(media);
    uint32_t width = media->patch_columns * media->settings.patch;
    uint32_t height = media->patch_rows * media->settings.patch;
    *r = (hr_resizer){
        .media = media,
        .across = make_axis(media->width, sideways ? height : width,
                            rows_backwards >> media->orientation & 1),
        .down = make_axis(media->height, sideways ? width : height,
                          columns_backwards >> media->orientation & 1),
        .ring_width = (size_t)(sideways ? media->width : width) * RGB,
    };
    size_t used = 0;
    axis *axes[] = {&r->across, &r->down};
    for (size_t i = 0; i < HR_COUNT(axes); i++) {
        axis *a = axes[i];
        a->spans = carve(scratch, &used, a->to * sizeof *a->spans);
        a->weights = carve(scratch, &used, (size_t)a->to * a->taps * sizeof *a->weights);
    }
    r->ring = carve(scratch, &used, r->down.taps * r->ring_width);
    r->sums = carve(scratch, &used, r->ring_width * sizeof *r->sums);
    r->blended = carve(scratch, &used, r->ring_width);
    r->finished = carve(scratch, &used, (size_t)r->across.to * RGB);
    return used;
}

/* The largest grid of tokens that has about the picture's shape. Small pictures are enlarged. */
static void fit(uint32_t width, uint32_t height, uint32_t side, uint32_t budget, uint32_t *columns,
                uint32_t *rows) {
    double factor = sqrt((double)budget * side * side / ((double)width * height));
    *columns = (uint32_t)(factor * width / side);
    *rows = (uint32_t)(factor * height / side);
    if (!*rows)
        *rows = 1, *columns = HR_MIN(width / height, budget);
    else if (!*columns)
        *columns = 1, *rows = HR_MIN(height / width, budget);
}

bool hr_picture_plan(hr_media *media, uint32_t budget, hr_error *err) {
    uint32_t width = media->width, height = media->height, columns, rows;
    if (!width || !height) return hr_media_corrupt(media, "it has no pixels", err);
    if ((uint64_t)width * height > HR_MEDIA_MAX_PIXELS || HR_MAX(width, height) > MAX_SIDE)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "the picture has %u x %u pixels, and the limit is %d in all and %d a side; "
                       "scale it down",
                       width, height, HR_MEDIA_MAX_PIXELS, MAX_SIDE);
    const hr_media_settings *settings = &media->settings;
    bool sideways = hr_picture_is_sideways(media);
    fit(sideways ? height : width, sideways ? width : height, settings->patch * settings->pool,
        budget, &columns, &rows);
    media->patch_columns = columns * settings->pool;
    media->patch_rows = rows * settings->pool;
    media->part_count = 1;
    media->tokens = columns * rows;
    media->row_width = settings->patch * settings->patch * RGB;
    media->feature_count = (size_t)media->patch_columns * media->patch_rows * media->row_width;
    hr_resizer measured;
    media->scratch_bytes += lay_out(&measured, media, NULL);
    return true;
}

bool hr_picture_decode(const hr_media *media, float *features, uint8_t *scratch, hr_error *err) {
    hr_resizer resizer;
    scratch += lay_out(&resizer, media, scratch);
    resizer.features = features;
    weigh(&resizer.across);
    weigh(&resizer.down);
    return media->codec->read_picture(media, &resizer, scratch, err);
}
