/* The memory plan: arithmetic on sizes, done before anything is loaded.
 *
 * What is left of the budget after the process and the resident weights is the pool. The expert
 * cache has all of it, but lends to sessions and to passes, down to its own minimum. The plan
 * promises that every planned session can reach the context at the same time, in the smallest
 * batches if need be.
 */
#ifndef HR_STORE_PLAN_H
#define HR_STORE_PLAN_H

#include "base/base.h"

enum {
    HR_PAGE_TOKENS = 256, /* keys and values are borrowed by the page */
    HR_LEAST_BATCH = 16,
};

typedef struct hr_needs {
    size_t process, weights;
    size_t tables;       /* lookup tables, which are held only if there is room to spare */
    size_t opening_peak; /* of the process while the headers were read; the budget covers it too */
    size_t cache_least, cache_full;
    size_t session; /* each, apart from its pages */
    size_t page;
    size_t (*batch_bytes)(void *user, uint32_t rows);
    void *user;
    uint32_t trained_context;
    uint32_t sessions;
    uint32_t context, batch; /* as the user asked; 0 leaves them to the plan */
    bool of_card;            /* the budget is --vram */
} hr_needs;

typedef struct hr_plan {
    uint64_t budget, least_budget;
    bool automatic;
    bool resident, holds_tables;
    size_t pool;
    uint32_t context, batch;
} hr_plan;

/* The budget for a user who gave none, from what is available and what the process holds. */
uint64_t hr_automatic_budget(uint64_t available, uint64_t held);

/* Refuses a budget that is too small, and names the smallest that works. */
bool hr_make_plan(const hr_needs *needs, uint64_t budget, bool automatic, hr_plan *plan,
                  hr_error *err);

#endif
