/* The fixed tables of the types whose codes are indices, in a form that vector code can gather. */
#ifndef HR_QUANT_GRIDS_H
#define HR_QUANT_GRIDS_H

#include <stdint.h>

extern const int8_t hr_iq4_levels[16];
extern const int8_t hr_fp4_levels[16]; /* doubled, which makes them whole */
extern const int8_t hr_iq2_levels[3];

/* Eight values an entry. Byte j holds the level of value j in its low nibble and that of value
 * j + 4 in its high one. A level indexes hr_iq2_levels; for IQ1 it is the value plus 1. */
extern const uint32_t hr_iq2_xxs_grid[256], hr_iq2_xs_grid[512], hr_iq2_s_grid[1024];
extern const uint32_t hr_iq1_grid[2048];

/* Four values an entry: byte j is the magnitude of value j. */
extern const uint32_t hr_iq3_xxs_grid[256], hr_iq3_s_grid[512];

#endif
