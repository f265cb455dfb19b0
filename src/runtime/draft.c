/* Drafting: guessing the tokens to come, and deciding how many guesses are worth a row.
 *
 * Nothing here can change a reply. A guess is kept only if the caller picks that very token from
 * the model's own logits, so sampling has the model's distribution, and even its seeded sequence.
 */
#include <string.h>

#include "runtime/feed.h"

enum { LONGEST_MATCH = 32 };

/* The latest of the longest earlier occurrences of the text's ending. Returns its length. */
static size_t find_match(const hr_token *tokens, size_t length, size_t *follower) {
    size_t best = 0;
    for (size_t end = length - 1; end > best && best < LONGEST_MATCH; end--) {
        size_t n = 0;
        while (n < end && n < LONGEST_MATCH && tokens[end - 1 - n] == tokens[length - 1 - n])
            n++;
        if (n <= best) continue;
        best = n;
        *follower = end;
    }
    return best;
}

/* Guesses that the text goes on as it did then; a match that runs into the present repeats. */
static void look_up(const hr_session *session, uint32_t most, hr_draft *draft) {
    size_t from = 0, match = find_match(session->tokens, session->length, &from);
    draft->guessed = match ? most : 0;
    for (uint32_t i = 0; i < draft->guessed; i++) {
        draft->tokens[i] = session->tokens[from + i % (session->length - from)];
        draft->grades[i] = hr_grade_of_match(match + i);
    }
}

static uint32_t room_for_draft(const hr_lane *lane) {
    const hr_model *model = lane->step.session->model;
    if (!lane->picking) return 0;
    return (uint32_t)HR_MIN(model->drafting.most, model->plan.context - lane->step.session->length);
}

/* The pass that is being planned. */
typedef struct outlook {
    double tokens; /* that it is expected to yield */
    double cost;   /* in rows */
} outlook;

/* A row pays if it yields more for its cost than the pass does so far. The margin is for errors in
 * the forecast, which would otherwise turn a level bet into a loss. */
static bool pays(const outlook *o, double chance, double cost) {
    return chance * o->cost > 1.1 * o->tokens * cost;
}

static void keep_what_pays(const hr_drafting *drafting, hr_draft *draft, outlook *o) {
    double chance = 1;
    for (draft->count = 0; draft->count < draft->guessed; draft->count++) {
        chance *= hr_forecast_chance(&drafting->forecast, draft->grades[draft->count]);
        if (drafting->mode == HR_DRAFT_AUTO && !pays(o, chance, 1)) break;
        o->tokens += chance;
        o->cost++;
    }
}

void hr_feed_draft(hr_feed *feed) {
    const hr_drafting *drafting = &feed->model->drafting;
    uint32_t rows = (uint32_t)feed->total;
    outlook o = {rows, hr_forecast_cost(&drafting->forecast, rows)};
    for (hr_lane *lane = feed->lanes; lane < feed->lanes + feed->lane_count; lane++) {
        hr_session *session = lane->step.session;
        hr_draft *draft = &lane->draft;
        uint32_t most = room_for_draft(lane);
        if (!most) continue;
        look_up(session, most, draft);
        keep_what_pays(drafting, draft, &o);
        memcpy(session->tokens + session->length, draft->tokens, draft->count * sizeof(hr_token));
    }
}

void hr_feed_learn(hr_feed *feed, double seconds) {
    hr_drafting *drafting = &feed->model->drafting;
    uint32_t rows = (uint32_t)feed->total;
    for (const hr_lane *lane = feed->lanes; lane < feed->lanes + feed->lane_count; lane++) {
        const hr_draft *draft = &lane->draft;
        for (uint32_t i = 0; i <= lane->accepted && i < draft->guessed; i++)
            hr_forecast_outcome(&drafting->forecast, draft->grades[i],
                                i < lane->accepted || draft->tokens[i] == lane->picked);
        drafting->drafted += draft->count;
        drafting->accepted += lane->accepted;
        rows += draft->count;
    }
    if (drafting->timed) hr_forecast_timing(&drafting->forecast, rows, seconds);
}
