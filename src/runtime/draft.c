/* Drafting: guessing the tokens to come, and deciding how many guesses are worth a row.
 *
 * Nothing here can change a reply. A guess is kept only if the caller picks that very token from
 * the model's own logits, so sampling has the model's distribution, and even its seeded sequence.
 */
#include <string.h>

#include "runtime/feed.h"

enum {
    LONGEST_MATCH = 32,
    PROBE_STEPS = 16,     /* a drafter that does not pay is tried this seldom */
    RECENT_TOKENS = 4096, /* that lend their uncommon ones to the shortlist */
};

/* The pass that is being planned. */
typedef struct outlook {
    hr_drafting *drafting;
    double tokens; /* that it is expected to yield */
    double cost;   /* in rows */
} outlook;

/* The tokens that a row must yield to pay: as many for its cost as the pass does so far. The margin
 * is for errors in the forecast, which would otherwise turn a level bet into a loss. */
static double price(const outlook *o) {
    return o->drafting->mode == HR_DRAFT_AUTO ? 1.1 * o->tokens / o->cost : 0;
}

/* Gives the draft's next guess a row, if that pays. */
static bool verify_next(outlook *o, hr_lane *lane) {
    hr_draft *draft = &lane->draft;
    hr_session *session = lane->step.session;
    draft->chance *= hr_forecast_chance(&o->drafting->forecast, draft->grades[draft->count]);
    if (draft->chance < price(o)) return false;
    o->tokens += draft->chance;
    o->cost++;
    session->tokens[session->length + draft->count] = draft->tokens[draft->count];
    return ++draft->count < draft->most;
}

/* ---- Lookup -------------------------------------------------------------------------------- */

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
static void look_up(const hr_session *session, hr_draft *draft) {
    size_t from = 0, match = find_match(session->tokens, session->length, &from);
    draft->guessed = match ? draft->most : 0;
    for (uint32_t i = 0; i < draft->guessed; i++) {
        draft->tokens[i] = session->tokens[from + i % (session->length - from)];
        draft->grades[i] = hr_grade_of_match(match + i);
        if (hr_is_soft(draft->tokens[i])) draft->guessed = i;
    }
}

/* ---- The model's drafter ------------------------------------------------------------------- */

static uint32_t add_uncommon(const hr_session *session, hr_token *list, uint32_t count) {
    size_t oldest = session->length - HR_MIN(session->length, RECENT_TOKENS);
    for (size_t at = session->length; at-- > oldest && count < HR_MOST_OTHER_TOKENS;) {
        uint32_t i = 0;
        if (session->tokens[at] < HR_COMMON_TOKENS) continue;
        while (i < count && list[i] != session->tokens[at])
            i++;
        if (i == count) list[count++] = session->tokens[at];
    }
    return count;
}

/* One row for each lane that is still drafting. Returns the tokens that the step should gain. */
static double fill_draft_batch(hr_feed *f, const outlook *o) {
    hr_batch batch = {.tokens = f->tokens, .runs = f->runs, .wanted = f->wanted};
    double gain = 0;
    EACH_LANE (lane, f) {
        hr_session *session = lane->step.session;
        if (!lane->draft.by_model || batch.rows == HR_HEAD_ROWS) continue;
        uint32_t row = batch.rows++, position = session->state.length + lane->draft.count;
        f->owners[row] = lane;
        f->runs[row] = (hr_run){&session->state, row, 1, position, session->tokens, 0, NULL};
        f->tokens[row] = session->tokens[position];
        f->wanted[row] = row;
        gain += hr_forecast_gain(&o->drafting->forecast, lane->draft.chance, price(o));
    }
    batch.run_count = batch.wanted_count = batch.rows;
    f->pass.batch = batch;
    return gain;
}

static void ask_model(hr_feed *f, outlook *o) {
    hr_drafting *drafting = o->drafting;
    hr_token others[HR_MOST_OTHER_TOKENS];
    hr_guessed guesses[HR_HEAD_ROWS];
    hr_shortlist shortlist = {.others = others, .guesses = guesses};
    for (bool first = true; hr_pass_live(&f->pass); first = false) {
        double cost = hr_forecast_guess_cost(&drafting->forecast), gain = fill_draft_batch(f, o);
        uint32_t rows = f->pass.batch.rows;
        if (!rows || (gain < cost * price(o) && !(first && ++drafting->idle_steps >= PROBE_STEPS)))
            return;
        drafting->idle_steps = 0;
        o->cost += cost;
        for (uint32_t row = 0; first && row < rows; row++)
            shortlist.other_count =
                add_uncommon(f->owners[row]->step.session, others, shortlist.other_count);

        double start = hr_now();
        f->pass.used = 0;
        hr_network_draft(&f->model->network, &f->pass, shortlist);
        if (drafting->timed) hr_forecast_guess_timing(&drafting->forecast, hr_now() - start);
        for (uint32_t row = 0; hr_pass_live(&f->pass) && row < rows; row++) {
            hr_draft *draft = &f->owners[row]->draft;
            draft->tokens[draft->guessed] = guesses[row].token;
            draft->grades[draft->guessed++] = hr_grade_of_confidence(guesses[row].probability);
            draft->by_model = verify_next(o, f->owners[row]);
        }
    }
}

/* ---- A step -------------------------------------------------------------------------------- */

static void begin_draft(outlook *o, hr_lane *lane) {
    const hr_session *session = lane->step.session;
    const hr_forecast *forecast = &o->drafting->forecast;
    hr_draft *draft = &lane->draft;
    draft->most =
        (uint32_t)HR_MIN(o->drafting->most, session->model->plan.context - session->length);
    draft->chance = 1;
    if (!lane->picking || !draft->most) return;
    if (o->drafting->mode != HR_DRAFT_MTP) look_up(session, draft);
    draft->by_model = session->model->network.drafter &&
                      (!draft->guessed || hr_forecast_chance(forecast, draft->grades[0]) <
                                              hr_forecast_gain(forecast, 1, 0));
    if (draft->by_model) {
        draft->has_rival = draft->guessed;
        draft->rival = draft->tokens[0];
        draft->rival_grade = draft->grades[0];
        draft->guessed = 0;
    }
    while (draft->count < draft->guessed && verify_next(o, lane)) {
    }
}

void hr_feed_draft(hr_feed *feed) {
    hr_drafting *drafting = &feed->model->drafting;
    uint32_t rows = (uint32_t)feed->total;
    outlook o = {drafting, rows, hr_forecast_cost(&drafting->forecast, rows)};
    EACH_LANE (lane, feed)
        begin_draft(&o, lane);
    ask_model(feed, &o);
}

void hr_feed_learn(hr_feed *feed, double seconds) {
    hr_drafting *drafting = &feed->model->drafting;
    uint32_t rows = (uint32_t)feed->total;
    EACH_LANE (lane, feed) {
        const hr_draft *draft = &lane->draft;
        for (uint32_t i = 0; i <= lane->accepted && i < draft->guessed; i++)
            hr_forecast_outcome(&drafting->forecast, draft->grades[i],
                                i < lane->accepted || draft->tokens[i] == lane->picked);
        if (draft->has_rival)
            hr_forecast_outcome(&drafting->forecast, draft->rival_grade,
                                draft->rival == (lane->accepted ? draft->tokens[0] : lane->picked));
        drafting->drafted += draft->count;
        drafting->accepted += lane->accepted;
        rows += draft->count;
    }
    if (drafting->timed) hr_forecast_timing(&drafting->forecast, rows, seconds);
}
