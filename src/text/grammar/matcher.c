#include "text/grammar/matcher.h"

#include <stdlib.h>

enum {
    MAX_PATHS = 2048,   /* more are dropped, which narrows the choice but lets nothing wrong pass */
    MAX_HELD = 1 << 18, /* of paths, and of frames */
    MAX_INDENT = 40,
};

/* A string's state. Its low byte is that of UTF-8, or one of these within an escape. The next byte
 * says how much of </parameter> the text ends with. */
enum {
    BACKSLASH = 32,
    HEX_1,
    HEX_2,
    HEX_2_OF_D,
    HEX_3,
    HEX_4,
    TAG_SHIFT = 8,
    CHARACTER_MASK = 255
};

static bool make_room(hr_matcher *matcher, void *array, size_t *capacity, size_t used,
                      size_t size) {
    if (used < *capacity || (used < MAX_HELD && hr_grow(array, capacity, used + 1, size, NULL)))
        return true;
    matcher->failed = true;
    return false;
}

static void keep(hr_matcher *matcher, hr_paths *to, const hr_path *path) {
    if (to->end - to->start < MAX_PATHS &&
        make_room(matcher, &matcher->paths, &matcher->path_capacity, to->end, sizeof *path))
        matcher->paths[to->end++] = *path;
}

/* Follows the ops that consume nothing, and keeps a path at each one that does. */
static void follow(hr_matcher *matcher, hr_paths *to, hr_pc pc, uint32_t frame, uint32_t count) {
    for (;;) {
        const hr_op *op = &matcher->program->ops[pc];
        hr_path path = {.pc = pc, .frame = frame, .count = count};
        pc = op->next;
        switch (op->kind) {
        case HR_OP_DEAD: return;
        case HR_OP_FORK:
            follow(matcher, to, pc, frame, count);
            pc = op->other;
            break;
        case HR_OP_CALL:
            if (!make_room(matcher, &matcher->frames, &matcher->frame_capacity, to->frames,
                           sizeof(hr_frame)))
                return;
            matcher->frames[to->frames] = (hr_frame){.next = pc, .parent = frame, .count = count};
            pc = op->other, frame = to->frames++, count = 0;
            break;
        case HR_OP_RETURN: {
            hr_frame *caller = &matcher->frames[frame];
            if (caller->left == matcher->steps) return;
            caller->left = matcher->steps;
            pc = caller->next, frame = caller->parent, count = caller->count;
            break;
        }
        case HR_OP_COUNT: count++; break;
        case HR_OP_WITHIN:
            if (count < op->least || count > op->most) return;
            break;
        case HR_OP_SPACE: keep(matcher, to, &path); break;
        case HR_OP_DONE:
        case HR_OP_TEXT:
        case HR_OP_MARKER:
        case HR_OP_NUMBER: keep(matcher, to, &path); return;
        default:
            if (op->most) keep(matcher, to, &path);
            if (op->least) return;
        }
    }
}

/* ---- Strings. Each function returns the next state, or -1. --------------------------------- */

/* No escape spells a surrogate: a character that needs two is written as itself. */
static int escaped_step(int state, int byte) {
    int lower = byte | 0x20;
    bool hex = (byte >= '0' && byte <= '9') || (lower >= 'a' && lower <= 'f');
    switch (state) {
    case 0:
        if (byte == '\\') return BACKSLASH;
        return byte < ' ' || byte == '"' ? -1 : hr_utf8_step(0, (uint8_t)byte);
    case BACKSLASH:
        if (byte == 'u') return HEX_1;
        return byte && strchr("\"\\/bfnrt", byte) ? 0 : -1;
    case HEX_1: return !hex ? -1 : lower == 'd' ? HEX_2_OF_D : HEX_2;
    case HEX_2_OF_D: return byte >= '0' && byte <= '7' ? HEX_3 : -1;
    case HEX_2: return hex ? HEX_3 : -1;
    case HEX_3: return hex ? HEX_4 : -1;
    case HEX_4: return hex ? 0 : -1;
    default: return hr_utf8_step(state, (uint8_t)byte);
    }
}

static int tagged_step(int state, int byte) {
    static const char tag[] = "</parameter>";
    int utf8 = hr_utf8_step(state & CHARACTER_MASK, (uint8_t)byte), matched = state >> TAG_SHIFT;
    matched = byte == tag[matched] ? matched + 1 : byte == tag[0];
    return utf8 < 0 || !tag[matched] ? -1 : matched << TAG_SHIFT | utf8;
}

static int string_step(hr_op_kind kind, int state, int byte) {
    if (kind == HR_OP_ESCAPED) return escaped_step(state, byte);
    if (kind == HR_OP_TAGGED) return tagged_step(state, byte);
    if (kind == HR_OP_RAW) return hr_utf8_step(state, (uint8_t)byte);
    int lower = byte | 0x20;
    return (lower >= 'a' && lower <= 'z') || (byte >= '0' && byte <= '9') || byte == '_' ? 0 : -1;
}

/* ---- Steps --------------------------------------------------------------------------------- */

enum { STAYS = 1, LEAVES = 2 };

static unsigned consume_character(const hr_op *op, hr_path *path, int byte) {
    int state = string_step(op->kind, (int)path->state, byte);
    if (state < 0) return 0;
    path->state = (uint32_t)state;
    if (state & CHARACTER_MASK) return STAYS;
    /* Counting stops when it can no longer matter, and the path then stays the same. */
    path->count += path->count < op->least || op->most != HR_UNLIMITED;
    return (path->count < op->most ? STAYS : 0) | (path->count >= op->least ? LEAVES : 0);
}

/* Says whether the path can stay in its op, leave it, both or neither. */
static unsigned consume(const hr_program *program, const hr_op *op, hr_path *path, int input) {
    if (input >= HR_FIRST_MARKER)
        return op->kind == HR_OP_MARKER && op->marker == input - HR_FIRST_MARKER ? LEAVES : 0;
    switch (op->kind) {
    case HR_OP_DONE:
    case HR_OP_MARKER: return 0;
    case HR_OP_TEXT:
        if ((uint8_t)program->text.bytes[op->start + path->state] != input) return 0;
        return ++path->state == op->length ? LEAVES : STAYS;
    case HR_OP_SPACE:
        if (!path->state++) return input == '\n' ? STAYS | LEAVES : input == ' ' ? LEAVES : 0;
        if (input != ' ' && input != '\t') return 0;
        return path->state > MAX_INDENT ? LEAVES : STAYS | LEAVES;
    case HR_OP_NUMBER:
        if (!hr_number_step(&path->number, &op->range, input)) return 0;
        return hr_number_is_whole(&path->number, &op->range) ? STAYS | LEAVES : STAYS;
    default: return consume_character(op, path, input);
    }
}

hr_paths hr_match_start(hr_matcher *matcher, hr_pc pc) {
    hr_paths to = {0};
    matcher->steps++;
    follow(matcher, &to, pc, 0, 0);
    return to;
}

hr_paths hr_match_step(hr_matcher *matcher, hr_paths from, int input) {
    hr_paths to = {from.end, from.end, from.frames};
    matcher->steps++;
    for (uint32_t i = from.start; i < from.end; i++) {
        hr_path path = matcher->paths[i];
        const hr_op *op = &matcher->program->ops[path.pc];
        unsigned outcome = consume(matcher->program, op, &path, input);
        if (outcome & STAYS) keep(matcher, &to, &path);
        if (outcome & LEAVES)
            follow(matcher, &to, op->next, path.frame, op->kind >= HR_OP_ESCAPED ? 0 : path.count);
    }
    return to;
}

hr_paths hr_match_bytes(hr_matcher *matcher, hr_paths from, hr_span bytes) {
    for (size_t i = 0; i < bytes.length && hr_paths_any(from); i++)
        from = hr_match_step(matcher, from, (uint8_t)bytes.bytes[i]);
    return from;
}

hr_paths hr_match_select(hr_matcher *matcher, hr_paths from, bool in_text) {
    hr_paths to = {from.end, from.end, from.frames};
    for (uint32_t i = from.start; i < from.end; i++) {
        hr_path path = matcher->paths[i];
        hr_op_kind kind = matcher->program->ops[path.pc].kind;
        bool text = kind >= HR_OP_ESCAPED && kind != HR_OP_WORD && !(path.state & CHARACTER_MASK);
        if (text == in_text) keep(matcher, &to, &path);
    }
    return to;
}

void hr_matcher_free(hr_matcher *matcher) {
    free(matcher->paths);
    free(matcher->frames);
}
