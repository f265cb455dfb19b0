/* A number with a bound has no exponent and at most 15 digits. Its digits and its power of ten are
 * then exact as doubles, so their quotient is the very value that a JSON reader will get. */
#include "text/grammar/number.h"

#include <math.h>

enum { BOUNDED_DIGITS = 15, FREE_DIGITS = 18, EXPONENT_DIGITS = 2 };
enum { START, SIGN, ZERO, WHOLE, POINT, FRACTION, E, E_SIGN, EXPONENT };

static const double tens[BOUNDED_DIGITS + 1] = {1e0, 1e1, 1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                                1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15};

static bool is_bounded(const hr_range *range) {
    return isfinite(range->least) || isfinite(range->most);
}

/* Whether `more` digits, the last `decimals` of them after the point, can bring it into range. */
static bool reaches(const hr_number *number, const hr_range *range, int more, int decimals) {
    double least = number->negative ? -range->most : range->least;
    double most = number->negative ? -range->least : range->most;
    double scale = tens[number->decimals + decimals], first = (double)number->digits * tens[more];
    double digits = fmax(first, round(least * scale));
    if (digits / scale < least) digits++;
    return digits < first + tens[more] && digits / scale <= most;
}

static bool can_end(const hr_number *number, const hr_range *range) {
    if (number->phase <= SIGN) {
        for (int byte = '0'; byte <= '9'; byte++) {
            hr_number next = *number;
            if (hr_number_step(&next, range, byte)) return true;
        }
        return false;
    }
    int room = BOUNDED_DIGITS - number->count;
    if (room < (number->phase == POINT)) return false;
    for (int whole = 0; whole <= (number->phase == WHOLE ? room : 0); whole++) {
        int decimals = range->integer ? 0 : room - whole;
        if (reaches(number, range, whole + decimals, decimals)) return true;
    }
    return false;
}

static bool take_digit(hr_number *number, int digit) {
    if (number->phase == ZERO) return false;
    if (number->phase >= E) {
        number->phase = EXPONENT;
        return ++number->count <= EXPONENT_DIGITS;
    }
    if (number->phase >= POINT) {
        number->phase = FRACTION;
        number->decimals++;
    } else {
        number->phase = number->phase <= SIGN && !digit ? ZERO : WHOLE;
    }
    number->digits = number->digits * 10 + (uint64_t)digit;
    return ++number->count <= FREE_DIGITS;
}

static bool take(hr_number *number, const hr_range *range, int byte) {
    int phase = number->phase;
    bool after_whole = phase == ZERO || phase == WHOLE;
    if (byte >= '0' && byte <= '9') return take_digit(number, byte - '0');
    if (byte == '-' && phase == START) {
        *number = (hr_number){.phase = SIGN, .negative = true};
        return range->least < 0;
    }
    if (byte == '.' && after_whole) {
        number->phase = POINT;
        return !range->integer && number->count < FREE_DIGITS;
    }
    if ((byte == 'e' || byte == 'E') && (after_whole || phase == FRACTION)) {
        *number = (hr_number){.phase = E};
        return !range->integer && !is_bounded(range);
    }
    number->phase = E_SIGN;
    return (byte == '+' || byte == '-') && phase == E;
}

bool hr_number_step(hr_number *number, const hr_range *range, int byte) {
    return take(number, range, byte) && (!is_bounded(range) || can_end(number, range));
}

bool hr_number_is_whole(const hr_number *number, const hr_range *range) {
    int phase = number->phase;
    return (phase == ZERO || phase == WHOLE || phase == FRACTION || phase == EXPONENT) &&
           (!is_bounded(range) || reaches(number, range, 0, 0));
}

bool hr_range_is_empty(const hr_range *range) {
    return !can_end(&(hr_number){0}, range) && !hr_number_step(&(hr_number){0}, range, '-');
}
