/* Every 16-bit float, against the definition in IEEE 754. */
#include "unit.h"

#include <float.h>
#include <math.h>

#include "quant/half.h"

enum { SIGN = 0x8000, F16_INFINITY = 0x7c00 };

/* As if the largest exponent were an ordinary one. */
static float magnitude(unsigned bits, int fraction_bits, int bias) {
    unsigned one = 1U << fraction_bits, exponent = bits >> fraction_bits;
    return ldexpf((float)(exponent ? one + bits % one : bits),
                  (exponent ? (int)exponent : 1) - bias - fraction_bits);
}

static void check_widening(float (*widen)(uint16_t), int fraction_bits, int bias) {
    unsigned infinity = (2U * bias + 1) << fraction_bits;
    for (unsigned bits = 0; bits <= infinity; bits++) {
        float value = bits == infinity ? INFINITY : magnitude(bits, fraction_bits, bias);
        assert_int_equal(hr_float_bits(widen(bits)), hr_float_bits(value));
        assert_int_equal(hr_float_bits(widen(bits | SIGN)), hr_float_bits(-value));
    }
    for (unsigned bits = infinity + 1; bits < SIGN; bits++)
        assert_true(isnan(widen(bits)) && isnan(widen(bits | SIGN)));
}

static void every_half_widens_exactly(void **state) {
    (void)state;
    check_widening(hr_from_f16, 10, 15);
    check_widening(hr_from_bf16, 7, 127);
}

static void check_narrowing(float value, unsigned expected) {
    assert_int_equal(hr_to_f16(value), expected);
    assert_int_equal(hr_to_f16(-value), expected | SIGN);
}

static void every_midpoint_rounds_to_even(void **state) {
    (void)state;
    for (unsigned bits = 0; bits < F16_INFINITY; bits++) {
        float value = magnitude(bits, 10, 15), middle = (value + magnitude(bits + 1, 10, 15)) / 2;
        check_narrowing(value, bits);
        check_narrowing(nextafterf(middle, 0), bits);
        check_narrowing(middle, bits + bits % 2);
        check_narrowing(nextafterf(middle, INFINITY), bits + 1);
    }
    check_narrowing(FLT_TRUE_MIN, 0);
    check_narrowing(FLT_MAX, F16_INFINITY);
    check_narrowing(INFINITY, F16_INFINITY);
    assert_true(isnan(hr_from_f16(hr_to_f16(hr_float_from_bits(0x7f800001)))));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_widens_exactly),
        cmocka_unit_test(every_midpoint_rounds_to_even),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
