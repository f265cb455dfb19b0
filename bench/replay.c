/* Replays a trace from --trace against caches of several sizes, and prints decode's hit rates:
 * an LRU cache for each layer, one for all layers, headrace's own policy, and the best that any
 * policy could do if it knew the future. Prompts pass through the caches but are not counted.
 *
 * All experts count as of one size. The policy leaves slots spare, as it does in the engine. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/geometry.h"
#include "store/trace.h"

typedef struct trace {
    uint32_t layers, experts, routes;
    hr_demand *demands;
    size_t count;
    uint32_t *ids, *uses; /* of all demands, end to end */
    size_t choices;
} trace;

static void *need(void *memory) {
    if (memory) return memory;
    fputs("out of memory\n", stderr);
    exit(EXIT_FAILURE);
}

static void *zeroed(size_t count, size_t size) {
    return need(hr_alloc(count, size, NULL));
}

static size_t index_of(const trace *t, const hr_demand *d, size_t i) {
    return (size_t)d->layer * t->experts + d->ids[i];
}

static bool is_decode(const hr_demand *d) {
    return d->rows <= HR_DECODE_ROWS;
}

/* ---- The file ------------------------------------------------------------------------------ */

static bool take_number(char **at, uint32_t least, uint32_t most, uint32_t *number) {
    char *start = *at + (**at == ':');
    unsigned long value = strtoul(start, at, 10);
    *number = (uint32_t)value;
    return *at != start && value >= least && value <= most;
}

static bool take_heading(trace *t, char *line) {
    char *at = strstr(line, HR_TRACE_HEADING " ");
    if (!at) return false;
    at += strlen(HR_TRACE_HEADING);
    return take_number(&at, 1, HR_MAX_LAYERS + 1, &t->layers) &&
           take_number(&at, 1, HR_MAX_EXPERTS, &t->experts) &&
           take_number(&at, 1, t->experts, &t->routes);
}

/* Ids ascend, and so are distinct. */
static bool take_demand(trace *t, char *at, size_t capacities[3]) {
    hr_demand d = {0};
    if (!take_number(&at, 0, t->layers - 1, &d.layer) || !take_number(&at, 1, 1 << 24, &d.rows) ||
        !take_number(&at, 1, t->experts, &d.count))
        return false;
    if (!hr_grow(&t->demands, &capacities[0], t->count + 1, sizeof d, NULL) ||
        !hr_grow(&t->ids, &capacities[1], t->choices + d.count, sizeof *t->ids, NULL) ||
        !hr_grow(&t->uses, &capacities[2], t->choices + d.count, sizeof *t->uses, NULL))
        need(NULL);
    for (uint32_t i = 0, least = 0; i < d.count; i++, least = t->ids[t->choices++] + 1)
        if (!take_number(&at, least, t->experts - 1, &t->ids[t->choices]) ||
            !take_number(&at, 1, d.rows, &t->uses[t->choices]))
            return false;
    t->demands[t->count++] = d;
    return true;
}

static bool read_trace(trace *t, const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) {
        perror(path);
        return false;
    }
    char *line = NULL;
    size_t capacity = 0, capacities[3] = {0}, number = 0;
    bool ok = true;
    while (ok && getline(&line, &capacity, file) > 0)
        ok = !number++ ? take_heading(t, line)
                       : !line[strspn(line, " \t\r\n")] || take_demand(t, line, capacities);
    free(line);
    fclose(file);
    for (size_t i = 0, at = 0; i < t->count; at += t->demands[i++].count) {
        t->demands[i].ids = t->ids + at;
        t->demands[i].uses = t->uses + at;
    }
    if (!ok || !number) fprintf(stderr, "%s: line %zu is not that of a trace\n", path, number);
    return ok && number;
}

/* ---- The caches; each returns decode's hits ------------------------------------------------ */

static size_t replay_policy(const trace *t, size_t slots) {
    hr_policy *policy = need(hr_policy_create(t->layers, t->experts, t->routes, NULL));
    for (uint32_t layer = 0; layer < t->layers; layer++)
        hr_policy_add_layer(policy, 0);
    hr_policy_set_slots(policy, 0, slots);
    size_t hits = 0, evicted;
    for (const hr_demand *d = t->demands; d < t->demands + t->count; d++) {
        for (size_t i = 0; is_decode(d) && i < d->count; i++)
            hits += hr_policy_kept(policy)[index_of(t, d, i)];
        hr_policy_note(policy, d);
        while (hr_policy_evict(policy, 0, &evicted)) {
        }
    }
    hr_policy_destroy(policy);
    return hits;
}

/* Each choice gives its expert a claim, and the least claim in a full cache goes. The layers are
 * dealt out to `parts` caches, which share the slots evenly. */
static size_t replay_claims(const trace *t, const size_t *claims, size_t slots, size_t parts) {
    size_t *claim = zeroed((size_t)t->layers * t->experts, sizeof *claim); /* 0 if absent */
    size_t most = slots / parts + 1 + t->experts, hits = 0;
    size_t *members = zeroed(parts * most, sizeof *members), *sizes = zeroed(parts, sizeof *sizes);
    for (const hr_demand *d = t->demands; d < t->demands + t->count; d++) {
        size_t part = d->layer % parts, *held = members + part * most;
        for (size_t i = 0; i < d->count; i++) {
            size_t index = index_of(t, d, i);
            if (claim[index])
                hits += is_decode(d);
            else
                held[sizes[part]++] = index;
            claim[index] = *claims++;
        }
        while (sizes[part] > slots / parts + (part < slots % parts)) {
            size_t *least = held;
            for (size_t *member = held; member < held + sizes[part]; member++)
                if (claim[*member] < claim[*least]) least = member;
            claim[*least] = 0;
            *least = held[--sizes[part]];
        }
    }
    free(claim);
    free(members);
    free(sizes);
    return hits;
}

static size_t *claims_by_recency(const trace *t) {
    size_t *claims = zeroed(t->choices, sizeof *claims);
    for (size_t i = 0; i < t->choices; i++)
        claims[i] = i + 1;
    return claims;
}

/* Belady's rule: the sooner decode needs an expert again, the greater its claim. One that a prompt
 * reads before then can be picked up there for nothing. */
static size_t *claims_by_future(const trace *t) {
    size_t *claims = zeroed(t->choices, sizeof *claims), at = t->choices;
    size_t *soon = zeroed((size_t)t->layers * t->experts, sizeof *soon);
    for (size_t n = t->count; n--;) {
        const hr_demand *d = &t->demands[n];
        for (size_t i = d->count; i--;) {
            claims[--at] = 1 + soon[index_of(t, d, i)];
            soon[index_of(t, d, i)] = is_decode(d) ? t->count - n : 0;
        }
    }
    free(soon);
    return claims;
}

static void print_table(const trace *t, char **percents) {
    size_t *recency = claims_by_recency(t), *future = claims_by_future(t), decoded = 0;
    for (const hr_demand *d = t->demands; d < t->demands + t->count; d++)
        decoded += is_decode(d) ? d->count : 0;
    double each = 100 / (double)HR_MAX(decoded, 1);
    printf("%zu choices in decode; %u layers of %u experts\n\n", decoded, t->layers, t->experts);
    puts("| Experts held | LRU by layer | One LRU | headrace | Optimum |\n|---|---|---|---|---|");
    for (; *percents; percents++) {
        size_t slots = (size_t)(strtod(*percents, NULL) * t->layers * t->experts / 100);
        printf("| %s%% | %.1f%% | %.1f%% | %.1f%% | %.1f%% |\n", *percents,
               each * (double)replay_claims(t, recency, slots, t->layers),
               each * (double)replay_claims(t, recency, slots, 1),
               each * (double)replay_policy(t, slots),
               each * (double)replay_claims(t, future, slots, 1));
    }
    free(recency);
    free(future);
}

int main(int argc, char **argv) {
    bool usable = argc > 2;
    for (int i = 2; i < argc; i++) {
        char *end;
        double percent = strtod(argv[i], &end);
        usable = usable && !*end && percent > 0 && percent <= 100;
    }
    if (!usable) {
        fputs("usage: bench_replay TRACE PERCENT...   (of the experts, that a cache holds)\n",
              stderr);
        return 2;
    }
    trace t = {0};
    bool ok = read_trace(&t, argv[1]);
    if (ok) print_table(&t, argv + 2);
    free(t.demands);
    free(t.ids);
    free(t.uses);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
