/* Private to this room: what a folder needs to become a GGUF. */
#ifndef HR_FORMAT_CONVERT_H
#define HR_FORMAT_CONVERT_H

#include "format/listing.h"
#include "format/settings.h"

void hr_set_orders(const hr_family *family, const hr_geometry *geometry, hr_listed *tensor);

/* Writes the keys of the geometry, and sets the listing's rope_divisors if a GGUF needs them.
 * Faults are left in the settings. */
void hr_convert_settings(hr_settings *settings, hr_listing *listing, hr_gguf_writer *keys);

#endif
