#include "base/pages.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* from Linux 5.14 on */
#endif

static size_t whole_pages(size_t bytes) {
    return hr_round_up(HR_MAX(bytes, 1), (size_t)sysconf(_SC_PAGESIZE));
}

void *hr_pages_map(size_t bytes, hr_error *err) {
    size_t size = whole_pages(bytes);
    char *raw = mmap(NULL, size + HR_HUGE_PAGE, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (raw == MAP_FAILED) {
        hr_set_error(err, HR_ERROR_MEMORY, "the system refused %s of memory (%s); lower --mem",
                     hr_size(bytes).text, strerror(errno));
        return NULL;
    }
    size_t lead = -(uintptr_t)raw % HR_HUGE_PAGE;
    if (lead) munmap(raw, lead);
    munmap(raw + lead + size, HR_HUGE_PAGE - lead);
    madvise(raw + lead, size, MADV_HUGEPAGE); /* only a wish */
    return raw + lead;
}

void hr_pages_unmap(void *pages, size_t bytes) {
    if (pages) munmap(pages, whole_pages(bytes));
}

void hr_pages_make(void *pages, size_t bytes) {
    madvise(pages, bytes, MADV_POPULATE_WRITE);
}

void hr_pages_trim(void *pages, size_t bytes, size_t keep) {
    keep = hr_round_up(keep, HR_HUGE_PAGE);
    if (keep < bytes) madvise((char *)pages + keep, bytes - keep, MADV_DONTNEED);
}

typedef struct hr_leftover {
    struct hr_leftover *next;
    size_t bytes;
} hr_leftover;

void hr_leftovers_add(hr_leftovers *leftovers, void *pages, size_t bytes) {
    *(hr_leftover *)pages = (hr_leftover){leftovers->first, whole_pages(bytes)};
    leftovers->first = pages;
}

void hr_leftovers_drop(hr_leftovers *leftovers) {
    for (hr_leftover *first; (first = leftovers->first);) {
        leftovers->first = first->next;
        munmap(first, first->bytes);
    }
}

void *hr_leftovers_map(hr_leftovers *leftovers, size_t bytes, hr_error *err) {
    size_t size = whole_pages(bytes);
    for (hr_leftover **link = &leftovers->first, *each; (each = *link); link = &each->next) {
        if (each->bytes != size) continue;
        *link = each->next;
        return memset(each, 0, size);
    }
    hr_leftovers_drop(leftovers);
    return hr_pages_map(bytes, err);
}
