#include "store/lift.h"

#include "base/pages.h"

enum { READS = 8, PIECE = HR_LIFT_BUFFER / READS };

typedef struct lifter {
    hr_card *card;
    hr_reader *reader;
    hr_meter *meter;
    hr_error *err;
    uint8_t *buffer;
} lifter;

size_t hr_lifted_span(size_t bytes) {
    return bytes ? hr_round_up(bytes + HR_PLANE_SLACK, HR_CARD_UNIT) : 0;
}

size_t hr_weight_lifted_bytes(const hr_weight *weight) {
    size_t bytes = 0;
    for (hr_plane plane = 0; plane < HR_PLANES; plane++)
        bytes += hr_lifted_span(hr_plane_bytes(&weight->matrix.layout, plane));
    return bytes;
}

size_t hr_weights_lifted_bytes(const hr_weights *weights) {
    size_t bytes = 0;
    for (const hr_weight *weight = weights->first; weight; weight = weight->next)
        if (weight->home != HR_IN_RAM) bytes += hr_weight_lifted_bytes(weight);
    return bytes;
}

static bool lift_from_file(const lifter *l, uint8_t *to, hr_place place, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        hr_read reads[READS];
        size_t count = 0, start = done;
        for (; count < READS && done < bytes; done += reads[count++].bytes) {
            uint64_t offset = place.offset + done;
            reads[count] = (hr_read){.file = place.file,
                                     .offset = offset,
                                     .bytes = HR_MIN(bytes - done, PIECE - offset % HR_SECTOR),
                                     .buffer = l->buffer + count * PIECE};
        }
        if (!hr_reader_read_all(l->reader, reads, count, l->err)) return false;
        l->card->move(l->card, to + start, hr_read_data(reads), done - start);
        if (!l->card->settle(l->card, l->err) || !hr_meter_add(l->meter, done - start, l->err))
            return false;
    }
    return true;
}

static bool lift_weight(const lifter *l, hr_weight *weight, uint8_t *to) {
    for (hr_plane plane = 0; plane < hr_types[weight->matrix.layout.type].planes; plane++) {
        size_t bytes = hr_plane_bytes(&weight->matrix.layout, plane);
        if (weight->matrix.plane[plane])
            l->card->move(l->card, to, weight->matrix.plane[plane], bytes);
        else if (!lift_from_file(l, to, weight->tensor.place[plane], bytes))
            return false;
        weight->lifted[plane] = to;
        to += hr_lifted_span(bytes);
    }
    return true;
}

bool hr_weights_lift(hr_weights *weights, hr_card *card, uint8_t *memory, hr_reader *reader,
                     hr_meter *meter, hr_error *err) {
    lifter l = {card, reader, meter, err, hr_pages_map(HR_LIFT_BUFFER, err)};
    bool ok = l.buffer;
    weights->lifted = memory;
    for (hr_weight *weight = weights->first; ok && weight; weight = weight->next) {
        if (weight->home == HR_IN_RAM) continue;
        ok = lift_weight(&l, weight, memory);
        memory += hr_weight_lifted_bytes(weight);
    }
    ok = card->settle(card, ok ? err : NULL) && ok;
    hr_pages_unmap(l.buffer, HR_LIFT_BUFFER);
    if (!ok) hr_weights_lower(weights);
    return ok;
}

void hr_weights_lower(hr_weights *weights) {
    weights->lifted = NULL;
    for (hr_weight *weight = weights->first; weight; weight = weight->next)
        for (hr_plane plane = 0; plane < HR_PLANES; plane++)
            weight->lifted[plane] = NULL;
}
