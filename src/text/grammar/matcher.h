/* Runs a program on all its paths at once, as Thompson's construction does, with a stack a path.
 *
 * The paths that some input leads to are a slice of one array. A step writes its result right after
 * the slice that it began from, so trying one input after another needs no copy and no undoing. */
#ifndef HR_GRAMMAR_MATCHER_H
#define HR_GRAMMAR_MATCHER_H

#include "text/grammar/program.h"

/* Input is a byte, or a marker's token plus this. */
enum { HR_FIRST_MARKER = 256 };

/* Always waits at an op that consumes input, or at HR_DONE. */
typedef struct hr_path {
    hr_pc pc;
    uint32_t frame, count;
    uint32_t state; /* within the op; 0 between characters */
    hr_number number;
} hr_path;

typedef struct hr_frame {
    hr_pc next;
    uint32_t parent, count;
    uint64_t left; /* the last step that returned from it: paths that meet again become one */
} hr_frame;

typedef struct hr_paths {
    uint32_t start, end;
    uint32_t frames; /* how many are in use */
} hr_paths;

typedef struct hr_matcher {
    const hr_program *program;
    hr_path *paths;
    hr_frame *frames;
    size_t path_capacity, frame_capacity;
    uint64_t steps;
    bool failed; /* for want of memory, so some path was lost */
} hr_matcher;

static inline bool hr_paths_any(hr_paths paths) {
    return paths.end > paths.start;
}

hr_paths hr_match_start(hr_matcher *matcher, hr_pc pc);
hr_paths hr_match_step(hr_matcher *matcher, hr_paths from, int input);
hr_paths hr_match_bytes(hr_matcher *matcher, hr_paths from, hr_span bytes);

/* Copies those paths that are, or are not, between the characters of a string of any text. */
hr_paths hr_match_select(hr_matcher *matcher, hr_paths from, bool in_text);

void hr_matcher_free(hr_matcher *matcher);

#endif
