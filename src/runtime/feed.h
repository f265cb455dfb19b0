/* One call that takes sessions' new tokens through the model, in as many batches as they need. */
#ifndef HR_RUNTIME_FEED_H
#define HR_RUNTIME_FEED_H

#include "runtime/soft.h"

typedef struct hr_draft {
    uint32_t most;
    uint32_t guessed; /* all teach the forecast */
    uint32_t count;   /* the first ones, which are worth verifying */
    double chance;    /* that all so far are right */
    hr_token tokens[HR_MAX_DRAFT];
    uint8_t grades[HR_MAX_DRAFT];
    bool by_model; /* and it is to go on */
    /* Lookup's first guess, where the model's drafter was preferred. */
    bool has_rival;
    uint8_t rival_grade;
    hr_token rival;
} hr_draft;

/* One session's part. A draft lies in the session's token array, just past its length. */
typedef struct hr_lane {
    hr_step step;
    size_t length_before;
    size_t end; /* of what can be read: a two-way picture waits for its last token */
    hr_passages passages;
    hr_draft draft;
    uint32_t accepted;
    bool picking;    /* the next logits go to step.pick */
    hr_token picked; /* last */
} hr_lane;

typedef struct hr_feed {
    hr_model *model;
    hr_lane *lanes;
    size_t lane_count;
    hr_logits_fn *receive; /* with one lane only */
    void *user;
    uint64_t done, total; /* tokens, without drafts */
    double picking_seconds;
    uint32_t passages;   /* of all lanes */
    uint32_t least_rows; /* of a batch: a two-way picture cannot be split */

    /* The present batch. */
    hr_pass pass;
    hr_token *tokens;
    uint32_t *wanted, *ahead;
    hr_insert *inserts;
    hr_run *runs;
    hr_lane **owners; /* of the runs */
} hr_feed;

#define EACH_LANE(lane, f)                                                                         \
    for (hr_lane * (lane) = (f)->lanes; (lane) < (f)->lanes + (f)->lane_count; (lane)++)

/* Settles each lane's end and has its media encoded. Call hr_feed_close_media even if it fails. */
bool hr_feed_open_media(hr_feed *feed, hr_error *err);
void hr_feed_close_media(hr_feed *feed);

/* How many of a lane's next `rows` can go into a batch that ends with them. */
uint32_t hr_feed_whole_rows(const hr_feed *feed, const hr_lane *lane, uint32_t rows);

/* Gives the soft tokens of a lane's run their embeddings. */
void hr_feed_insert(hr_feed *feed, const hr_lane *lane, hr_run *run, hr_batch *batch);

/* Chooses each lane's draft, before a pass in which every lane has one new token. The pass has room
 * for a row of each. A failure is left in the pass. */
void hr_feed_draft(hr_feed *feed);

/* Learns from what became of the drafts, and from the `seconds` that verifying them took. */
void hr_feed_learn(hr_feed *feed, double seconds);

#endif
