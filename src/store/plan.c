#include "store/plan.h"

enum {
    LEAST_CONTEXT = 2048,   /* that a plan settles for when the user named none */
    RESIDENT_BATCH = 1024,  /* on a CPU, larger ones gain little once experts have dozens of rows */
    STREAMING_BATCH = 4096, /* a batch reads nearly every expert, so few large ones win */
};

/* Processes differ by a few pages from run to run, and a budget that we name must work next time.
 */
#define JITTER (2 * HR_MIB)

uint64_t hr_automatic_budget(uint64_t available, uint64_t held) {
    uint64_t headroom = HR_MIN(available / 10, 2 * HR_GIB); /* for other programs and the kernel */
    return available - headroom + held;
}

static size_t sessions_bytes(const hr_needs *needs, uint32_t context) {
    return needs->sessions * (needs->session + hr_div_up(context, HR_PAGE_TOKENS) * needs->page);
}

static uint32_t largest_batch(const hr_needs *needs, uint32_t rows, size_t room) {
    while (rows > HR_LEAST_BATCH && needs->batch_bytes(needs->user, rows) > room)
        rows = HR_MAX(rows / 2, HR_LEAST_BATCH);
    return rows;
}

/* Tables cost neither context nor, in a session of ordinary length, any expert's place. */
static bool has_room_for_tables(const hr_needs *needs, const hr_plan *plan, size_t least_pool) {
    size_t longest = needs->cache_least + sessions_bytes(needs, plan->context);
    size_t ordinary = least_pool + needs->cache_full - needs->cache_least;
    size_t batch = needs->batch_bytes(needs->user, plan->batch);
    return needs->tables + batch + HR_MAX(longest, ordinary) <= plan->pool;
}

static bool refuse(const hr_needs *needs, const hr_plan *plan, hr_error *err) {
    const char *or_context = needs->context > LEAST_CONTEXT ? ", or lower --ctx" : "";
    hr_size_text have = hr_size(plan->budget), need = hr_size(plan->least_budget);
    const char *memory = needs->of_card ? "the card's memory" : "memory";
    const char *flag = needs->of_card ? "--vram" : "--mem";
    if (plan->automatic)
        return hr_fail(err, HR_ERROR_MEMORY,
                       "only %s of %s is available and this model needs %s; close other "
                       "programs, or insist with %s %s%s",
                       have.text, memory, need.text, flag, need.text, or_context);
    return hr_fail(err, HR_ERROR_MEMORY,
                   "a %s budget of %s is too small for this model; use %s %s or more%s",
                   needs->of_card ? "VRAM" : "memory", have.text, flag, need.text, or_context);
}

bool hr_make_plan(const hr_needs *needs, uint64_t budget, bool automatic, hr_plan *plan,
                  hr_error *err) {
    uint32_t least_context =
        needs->context ? needs->context : HR_MIN(needs->trained_context, LEAST_CONTEXT);
    uint32_t least_batch = needs->batch ? HR_MIN(needs->batch, HR_LEAST_BATCH) : HR_LEAST_BATCH;
    size_t least_batch_bytes = needs->batch_bytes(needs->user, least_batch);
    size_t fixed = needs->process + needs->weights;
    size_t least_pool =
        needs->cache_least + sessions_bytes(needs, least_context) + least_batch_bytes;
    size_t least = HR_MAX(fixed + least_pool, needs->opening_peak);
    *plan = (hr_plan){.budget = budget,
                      .least_budget = hr_round_up(least + JITTER, HR_MIB),
                      .automatic = automatic,
                      .context = least_context};
    if (budget < least) return refuse(needs, plan, err);
    plan->pool = budget - fixed;
    size_t spare = plan->pool - least_pool;

    if (!needs->context) {
        size_t page = needs->sessions * needs->page;
        size_t tokens = page ? least_context + spare / page * HR_PAGE_TOKENS : SIZE_MAX;
        plan->context = (uint32_t)HR_MIN(tokens, needs->trained_context);
    }

    /* A batch takes only what a resident model leaves over, or half of a streamed one's cache. */
    size_t missing = needs->cache_full - needs->cache_least;
    plan->resident = spare >= missing;
    size_t room = least_batch_bytes + (plan->resident ? spare - missing : spare / 2);
    if (needs->cache_full) room = HR_MAX(room, least_batch_bytes + spare / 16);
    uint32_t rows = plan->resident && !needs->of_card ? RESIDENT_BATCH : STREAMING_BATCH;
    plan->batch = needs->batch ? largest_batch(needs, needs->batch, least_batch_bytes + spare)
                               : largest_batch(needs, rows, room);
    plan->holds_tables = has_room_for_tables(needs, plan, least_pool);
    if (plan->holds_tables) plan->pool -= needs->tables;
    return true;
}
