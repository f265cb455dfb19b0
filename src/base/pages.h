/* Memory straight from the kernel, in huge pages where it grants them. Unlike the heap's, it costs
 * nothing until touched and leaves the resident set at once when given back. */
#ifndef HR_BASE_PAGES_H
#define HR_BASE_PAGES_H

#include "base/base.h"

#define HR_HUGE_PAGE (2 * HR_MIB)

/* Zeroed, and aligned to a huge page. */
void *hr_pages_map(size_t bytes, hr_error *err);
void hr_pages_unmap(void *pages, size_t bytes);

/* Has the kernel make the pages now, if it can. What they hold stays. */
void hr_pages_make(void *pages, size_t bytes);

/* Gives back every huge page of a mapping that lies wholly past its first `keep` bytes. */
void hr_pages_trim(void *pages, size_t bytes, size_t keep);

/* Mappings that nobody uses, but that are still resident. The list is written in them. */
typedef struct hr_leftovers {
    struct hr_leftover *first;
} hr_leftovers;

void hr_leftovers_add(hr_leftovers *leftovers, void *pages, size_t bytes);
void hr_leftovers_drop(hr_leftovers *leftovers);

/* hr_pages_map that takes a leftover of that size, or else first drops them all. */
void *hr_leftovers_map(hr_leftovers *leftovers, size_t bytes, hr_error *err);

#endif
