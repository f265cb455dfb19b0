/* The one field of EXIF that matters here: which way the camera was held. */
#include <string.h>

#include "media/codec.h"

enum { UPRIGHT = 1, LAST_ORIENTATION = 8, ORIENTATION_TAG = 0x112, ENTRY_BYTES = 12 };

/* A number of the TIFF structure, in the byte order that its first byte names; 0 past its end. */
static uint32_t number(const uint8_t *tiff, size_t size, size_t at, size_t bytes) {
    uint32_t value = 0;
    if (at + bytes > size) return 0;
    for (size_t i = 0; i < bytes; i++)
        value = value << 8 | tiff[at + (tiff[0] == 'M' ? i : bytes - 1 - i)];
    return value;
}

uint32_t hr_exif_orientation(const uint8_t *exif, size_t size) {
    if (size >= 6 && !memcmp(exif, "Exif\0", 6)) exif += 6, size -= 6;
    if (number(exif, size, 2, 2) != 42) return UPRIGHT;
    size_t directory = number(exif, size, 4, 4);
    for (size_t i = 0, count = number(exif, size, directory, 2); i < count; i++) {
        size_t entry = directory + 2 + i * ENTRY_BYTES;
        if (number(exif, size, entry, 2) != ORIENTATION_TAG) continue;
        bool is_long = number(exif, size, entry + 2, 2) == 4;
        uint32_t value = number(exif, size, entry + 8, is_long ? 4 : 2);
        return value && value <= LAST_ORIENTATION ? value : UPRIGHT;
    }
    return UPRIGHT;
}
