#include "text/jinja/vm.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_DEPTH = 512,
    BASE_STEPS = 1 << 26,
    BASE_BYTES = 32 << 20,
    STEPS_PER_INPUT_BYTE = 64,
    BYTES_PER_INPUT_BYTE = 64,
    CHUNK_BYTES = 64 << 10,
};

typedef struct hr_chunk {
    struct hr_chunk *next;
    uint64_t memory[];
} chunk;

/* Apart from hr_vm_run, so that the machine is no local of the function that calls setjmp. */
static bool try_work(hr_vm *vm, void (*work)(hr_vm *, void *), void *user) {
    if (setjmp(vm->escape)) return false;
    work(vm, user);
    return true;
}

bool hr_vm_run(void (*work)(hr_vm *vm, void *user), void *user, hr_error *err) {
    hr_vm vm = {.err = err, .bytes_left = BASE_BYTES, .steps_left = BASE_STEPS, .line = 1};
    vm.seed = (uint64_t)(hr_now() * 1e9) ^ (uintptr_t)&vm;
    bool ok = try_work(&vm, work, user);
    for (chunk *next; vm.chunks; vm.chunks = next) {
        next = vm.chunks->next;
        free(vm.chunks);
    }
    return ok;
}

void hr_vm_abort(hr_vm *vm) {
    longjmp(vm->escape, 1);
}

void hr_vm_fail(hr_vm *vm, const char *format, ...) {
    char cause[400];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    hr_set_error(vm->err, HR_ERROR_TEMPLATE,
                 "the chat template fails at line %u: %s; use --raw to do without it", vm->line,
                 cause);
    hr_vm_abort(vm);
}

static void *new_chunk(hr_vm *vm, size_t bytes) {
    chunk *fresh = hr_alloc(1, sizeof(chunk) + bytes, vm->err);
    if (!fresh) hr_vm_abort(vm);
    fresh->next = vm->chunks;
    vm->chunks = fresh;
    return fresh->memory;
}

void *hr_vm_alloc(hr_vm *vm, size_t count, size_t size) {
    if (count >= vm->bytes_left / size) hr_vm_fail(vm, "it needs too much memory");
    size_t bytes = hr_round_up(HR_MAX(count, 1) * size, sizeof(uint64_t));
    vm->bytes_left -= HR_MIN(bytes, vm->bytes_left);
    if (bytes > CHUNK_BYTES / 8) return new_chunk(vm, bytes);
    if (bytes > vm->room_left) {
        vm->room = new_chunk(vm, CHUNK_BYTES);
        vm->room_left = CHUNK_BYTES;
    }
    vm->room += bytes;
    vm->room_left -= bytes;
    return vm->room - bytes;
}

void hr_vm_allow(hr_vm *vm, size_t input_bytes) {
    vm->steps_left += (uint64_t)input_bytes * STEPS_PER_INPUT_BYTE;
    vm->bytes_left += (uint64_t)input_bytes * BYTES_PER_INPUT_BYTE;
}

void hr_vm_spend(hr_vm *vm, uint64_t steps) {
    if (steps > vm->steps_left) hr_vm_fail(vm, "it takes too many steps");
    vm->steps_left -= steps;
}

void hr_vm_enter(hr_vm *vm) {
    hr_vm_spend(vm, 1);
    if (++vm->depth > MAX_DEPTH) hr_vm_fail(vm, "nesting is deeper than %d levels", MAX_DEPTH);
}
