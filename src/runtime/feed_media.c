/* Pictures and sound in a feed: which rows get a tower's embeddings, and which must stay together.
 *
 * Where a picture's tokens see one another both ways, each layer needs all of them from the layer
 * below. So no batch ends inside one, and no state stands there. */
#include <stdlib.h>

#include "runtime/feed.h"

#define EACH_PASSAGE(p, lane)                                                                      \
    for (const hr_passage *(p) = (lane)->passages.list;                                            \
         (p) && (p) < (lane)->passages.list + (lane)->passages.count; (p)++)

static bool is_two_way(const hr_feed *f, const hr_passage *p) {
    return f->model->towers.rules.two_way && hr_sense_of(p->media) == HR_VISION;
}

static bool open_lane(hr_feed *f, hr_lane *lane, hr_error *err) {
    hr_session *session = lane->step.session;
    lane->end = session->length;
    if (!hr_find_passages(session, &lane->passages, err)) return false;
    EACH_PASSAGE(p, lane) {
        if (!is_two_way(f, p)) continue;
        if (p->end > session->length)
            lane->end = p->start;
        else
            f->least_rows = HR_MAX(f->least_rows, p->end - p->start);
    }
    f->passages += (uint32_t)lane->passages.count;
    if (lane->end < session->length) {
        session->has_logits = false;
        if (lane->picking || f->receive)
            return hr_fail(err, HR_ERROR_ARGUMENT,
                           "this model reads a picture as a whole, and has no logits until its "
                           "last token is fed");
    }
    return hr_encode_passages(f->model, &lane->passages, err);
}

bool hr_feed_open_media(hr_feed *feed, hr_error *err) {
    feed->least_rows = 1;
    EACH_LANE (lane, feed)
        if (!open_lane(feed, lane, err)) return false;
    return true;
}

void hr_feed_close_media(hr_feed *feed) {
    if (feed->passages) hr_towers_release(feed->model);
    EACH_LANE (lane, feed)
        free(lane->passages.list);
}

uint32_t hr_feed_whole_rows(const hr_feed *feed, const hr_lane *lane, uint32_t rows) {
    uint32_t start = lane->step.session->state.length, end = start + rows;
    EACH_PASSAGE(p, lane)
    if (is_two_way(feed, p) && p->start < end && end < p->end)
        return HR_MAX(p->start, start) - start;
    return rows;
}

void hr_feed_insert(hr_feed *feed, const hr_lane *lane, hr_run *run, hr_batch *batch) {
    for (uint32_t row = 0; lane->passages.count && row < run->rows; row++)
        feed->ahead[run->first_row + row] = 0;
    EACH_PASSAGE(p, lane) {
        uint32_t start = HR_MAX(p->start, run->position);
        uint32_t end = HR_MIN(p->end, run->position + run->rows);
        if (start >= end) continue;
        uint32_t row = run->first_row + start - run->position;
        feed->inserts[batch->insert_count++] =
            (hr_insert){row, hr_buffer_rows(p->rows, start - p->start, end - start)};
        bool two_way = is_two_way(feed, p);
        for (uint32_t at = start; at < end; at++, row++) {
            feed->tokens[row] = feed->model->towers.rules.padding;
            if (two_way) feed->ahead[row] = end - 1 - at;
        }
        if (two_way) run->ahead = feed->ahead + run->first_row;
        batch->two_way |= two_way;
    }
}
