/* Private to this room: jansson, fitted to the JSON that models come with. */
#ifndef HR_FORMAT_JSON_H
#define HR_FORMAT_JSON_H

#include <jansson.h>

#include "base/base.h"

/* Parses terminated text as Python writes it. NaN and the infinities become strings, integers past
 * 64 bits become reals, and the last of two equal keys wins. `path` is for messages. */
json_t *hr_json_parse(const char *text, size_t length, const char *path, hr_error *err);

/* Steps through objects a member at a time: a tree of 100,000 tensors would take 100 MB. */
typedef struct hr_json_walk {
    const char *at, *end;
    const char *path;
    hr_error *err;
} hr_json_walk;

/* Must consume the member's value, with one of the two functions below. */
typedef bool hr_json_member_fn(void *user, const char *key, hr_json_walk *walk);

bool hr_json_walk_object(hr_json_walk *walk, hr_json_member_fn *visit, void *user);
json_t *hr_json_walk_value(hr_json_walk *walk);

#endif
