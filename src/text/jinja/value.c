#include "text/jinja/value.h"

#include <xxhash.h>

typedef struct hr_list_block {
    size_t used, capacity;
    hr_value items[];
} block;

void hr_value_reject(hr_vm *vm, hr_value value, const char *wanted) {
    static const char *const kinds[] = {
        [HR_UNDEFINED] = "an undefined value",
        [HR_NONE] = "none",
        [HR_BOOLEAN] = "a boolean",
        [HR_INTEGER] = "an integer",
        [HR_FLOAT] = "a float",
        [HR_STRING] = "a string",
        [HR_LIST] = "a list",
        [HR_TUPLE] = "a tuple",
        [HR_RANGE] = "a range",
        [HR_DICT] = "a mapping",
        [HR_NAMESPACE] = "a namespace",
        [HR_LOOP] = "a loop",
        [HR_MACRO] = "a macro",
        [HR_FUNCTION] = "a function",
    };
    if (value.kind == HR_UNDEFINED && value.name.length)
        hr_vm_fail(vm, "'%.*s' is undefined", HR_SHOWN(value.name));
    hr_vm_fail(vm, "%s is needed, not %s", wanted, kinds[value.kind]);
}

hr_text hr_need_string(hr_vm *vm, hr_value value) {
    if (value.kind != HR_STRING) hr_value_reject(vm, value, "a string");
    return value.text;
}

int64_t hr_need_integer(hr_vm *vm, hr_value value) {
    if (!hr_is_whole(value)) hr_value_reject(vm, value, "an integer");
    return value.integer;
}

const hr_dict *hr_need_dict(hr_vm *vm, hr_value value) {
    if (value.kind != HR_DICT) hr_value_reject(vm, value, "a mapping");
    return value.dict;
}

bool hr_value_truth(hr_value value) {
    if (hr_is_number(value)) return hr_as_real(value) != 0;
    if (hr_is_sequence(value)) return value.count;
    if (value.kind == HR_STRING) return value.text.span.length;
    return value.kind == HR_DICT ? value.dict->count > 0 : !hr_is_nothing(value);
}

/* ---- Comparing ----------------------------------------------------------------------------- */

/* The length of the beginning that two sequences share. */
static size_t common_items(hr_vm *vm, hr_value a, hr_value b) {
    size_t i = 0;
    while (i < a.count && i < b.count &&
           hr_value_equal(vm, hr_sequence_at(a, i), hr_sequence_at(b, i)))
        i++;
    return i;
}

static bool dicts_equal(hr_vm *vm, const hr_dict *a, const hr_dict *b) {
    for (size_t i = 0; i < a->count; i++) {
        const hr_value *other = hr_dict_find(vm, b, a->entries[i].key);
        if (!other || !hr_value_equal(vm, a->entries[i].value, *other)) return false;
    }
    return a->count == b->count;
}

static bool equal(hr_vm *vm, hr_value a, hr_value b) {
    if (hr_is_number(a) && hr_is_number(b))
        return hr_is_whole(a) && hr_is_whole(b) ? a.integer == b.integer
                                                : hr_as_real(a) == hr_as_real(b);
    if (a.kind != b.kind) return false;
    if (hr_is_sequence(a)) return a.count == b.count && common_items(vm, a, b) == a.count;
    switch (a.kind) {
    case HR_STRING: return a.text.span.length == b.text.span.length && !hr_value_compare(vm, a, b);
    case HR_DICT: return dicts_equal(vm, a.dict, b.dict);
    case HR_NAMESPACE: return a.dict == b.dict;
    case HR_LOOP: return a.loop == b.loop;
    case HR_MACRO: return a.macro == b.macro;
    case HR_FUNCTION: return a.function == b.function;
    default: return true;
    }
}

bool hr_value_equal(hr_vm *vm, hr_value a, hr_value b) {
    hr_vm_enter(vm);
    bool result = equal(vm, a, b);
    hr_vm_leave(vm);
    return result;
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

int hr_value_compare(hr_vm *vm, hr_value a, hr_value b) {
    hr_vm_spend(vm, 1);
    if (hr_is_whole(a) && hr_is_whole(b)) return ORDER(a.integer, b.integer);
    if (hr_is_number(a) && hr_is_number(b)) return ORDER(hr_as_real(a), hr_as_real(b));
    if (a.kind == HR_STRING) {
        hr_vm_scan(vm, a.text.span.length);
        return hr_span_compare(a.text.span, hr_need_string(vm, b).span);
    }
    if (!hr_is_sequence(a) || a.kind != b.kind)
        hr_value_reject(vm, hr_is_number(a) || hr_is_sequence(a) ? b : a, "a comparable value");
    size_t i = common_items(vm, a, b);
    if (i == a.count || i == b.count) return ORDER(a.count, b.count);
    hr_vm_enter(vm);
    int order = hr_value_compare(vm, hr_sequence_at(a, i), hr_sequence_at(b, i));
    hr_vm_leave(vm);
    return order;
}

/* ---- Sequences ----------------------------------------------------------------------------- */

hr_value hr_sequence_at(hr_value sequence, size_t index) {
    if (sequence.kind != HR_RANGE) return sequence.items[index];
    return hr_integer(sequence.start + (int64_t)index * sequence.step);
}

void hr_list_push(hr_vm *vm, hr_value *list, hr_value item) {
    block *b = list->block;
    if (!b || list->items + list->count != b->items + b->used || b->used == b->capacity) {
        size_t capacity = list->count + list->count / 2 + 2;
        b = hr_vm_alloc(vm, sizeof(block) + capacity * sizeof item, 1);
        b->used = list->count;
        b->capacity = capacity;
        if (list->count) memcpy(b->items, list->items, list->count * sizeof item);
        list->items = b->items;
        list->block = b;
    }
    b->items[b->used++] = item;
    list->count++;
}

void hr_list_extend(hr_vm *vm, hr_value *list, hr_value sequence) {
    for (size_t i = 0; i < sequence.count; i++)
        hr_list_push(vm, list, hr_sequence_at(sequence, i));
}

hr_value hr_value_items(hr_vm *vm, hr_value value) {
    if (hr_is_sequence(value)) return value;
    if (value.kind == HR_DICT) return hr_dict_view(vm, value.dict, HR_KEYS);
    hr_value list = hr_value_of(HR_LIST);
    if (value.kind == HR_UNDEFINED) return list;
    if (value.kind != HR_STRING) hr_value_reject(vm, value, "something to loop over");
    for (size_t start = 0, end = 0; start < value.text.span.length; start = end) {
        hr_utf8_next(value.text.span, &end);
        hr_list_push(vm, &list, hr_string(hr_text_cut(value.text, start, end)));
    }
    return list;
}

/* A merge sort of our own: a comparison may jump away, and qsort would then leak. */
static void sort_indices(hr_vm *vm, hr_value keys, int direction, size_t *order, size_t *spare,
                         size_t count) {
    if (count < 2) return;
    size_t half = count / 2;
    sort_indices(vm, keys, direction, order, spare, half);
    sort_indices(vm, keys, direction, order + half, spare, count - half);
    memcpy(spare, order, half * sizeof *order);
    for (size_t left = 0, right = half; left < half;) {
        size_t *to = &order[left + right - half];
        bool swap =
            right < count &&
            direction * hr_value_compare(vm, keys.items[order[right]], keys.items[spare[left]]) < 0;
        *to = swap ? order[right++] : spare[left++];
    }
}

hr_value hr_list_sorted(hr_vm *vm, hr_value items, hr_value keys, bool reverse) {
    size_t *order = hr_vm_alloc(vm, 2 * items.count, sizeof *order);
    for (size_t i = 0; i < items.count; i++)
        order[i] = i;
    sort_indices(vm, keys, reverse ? -1 : 1, order, order + items.count, items.count);
    hr_value sorted = hr_value_of(HR_LIST);
    for (size_t i = 0; i < items.count; i++)
        hr_list_push(vm, &sorted, hr_sequence_at(items, order[i]));
    return sorted;
}

/* ---- Dictionaries -------------------------------------------------------------------------- */

hr_value hr_dict_new(hr_vm *vm, hr_kind kind) {
    return (hr_value){kind, .dict = hr_vm_alloc(vm, 1, sizeof(hr_dict))};
}

static uint64_t hash(hr_vm *vm, hr_value key) {
    if (key.kind == HR_STRING) {
        hr_vm_scan(vm, key.text.span.length);
        return XXH3_64bits_withSeed(key.text.span.bytes, key.text.span.length, vm->seed);
    }
    double number = hr_is_number(key) ? hr_as_real(key) + 0.0 : 0; /* the sum makes -0 into 0 */
    return XXH3_64bits_withSeed(&number, sizeof number, vm->seed);
}

static uint32_t *slot_of(hr_vm *vm, const hr_dict *dict, hr_value key) {
    for (size_t i = hash(vm, key);; i++) {
        uint32_t *slot = &dict->slots[i & (2 * dict->capacity - 1)];
        if (!*slot || hr_value_equal(vm, dict->entries[*slot - 1].key, key)) return slot;
    }
}

const hr_value *hr_dict_find(hr_vm *vm, const hr_dict *dict, hr_value key) {
    uint32_t slot = dict->count ? *slot_of(vm, dict, key) : 0;
    return slot ? &dict->entries[slot - 1].value : NULL;
}

static void grow(hr_vm *vm, hr_dict *dict) {
    const hr_entry *old = dict->entries;
    dict->capacity = HR_MAX(2 * dict->capacity, 2);
    dict->entries = hr_vm_alloc(vm, dict->capacity, sizeof *dict->entries);
    dict->slots = hr_vm_alloc(vm, 2 * dict->capacity, sizeof *dict->slots);
    for (uint32_t i = 0; i < dict->count; i++) {
        dict->entries[i] = old[i];
        *slot_of(vm, dict, old[i].key) = i + 1;
    }
}

void hr_dict_put(hr_vm *vm, hr_dict *dict, hr_value key, hr_value value) {
    if (dict->count == dict->capacity) grow(vm, dict);
    uint32_t *slot = slot_of(vm, dict, key);
    if (!*slot) {
        dict->entries[dict->count].key = key;
        *slot = (uint32_t)++dict->count;
    }
    dict->entries[*slot - 1].value = value;
}

hr_value hr_dict_view(hr_vm *vm, const hr_dict *dict, hr_view view) {
    hr_value list = hr_value_of(HR_LIST);
    for (size_t i = 0; i < dict->count; i++) {
        const hr_entry *entry = &dict->entries[i];
        hr_value item = view == HR_KEYS ? entry->key : entry->value;
        if (view == HR_PAIRS) {
            item = hr_value_of(HR_TUPLE);
            hr_list_push(vm, &item, entry->key);
            hr_list_push(vm, &item, entry->value);
        }
        hr_list_push(vm, &list, item);
    }
    return list;
}
