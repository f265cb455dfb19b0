/* One rendering's arena and limits. All its memory is in the arena, so a failure anywhere simply
 * jumps back to hr_vm_run, and no function of the engine returns an error. */
#ifndef HR_JINJA_VM_H
#define HR_JINJA_VM_H

#include <setjmp.h>

#include "text/unicode.h"

typedef struct hr_vm {
    jmp_buf escape;
    hr_error *err;
    struct hr_chunk *chunks;
    char *room; /* the unused part of the newest small chunk */
    size_t room_left;
    uint64_t bytes_left, steps_left;
    uint64_t seed; /* of the dictionaries' hash */
    unsigned depth, line;
} hr_vm;

/* Calls `work` on a new machine, and frees the arena however it ends. */
bool hr_vm_run(void (*work)(hr_vm *vm, void *user), void *user, hr_error *err);

/* Ends the run: with the template's line and a cause, or with the error already set. */
_Noreturn void hr_vm_fail(hr_vm *vm, const char *format, ...) HR_PRINTF(2);
_Noreturn void hr_vm_abort(hr_vm *vm);

/* Zeroed memory. */
void *hr_vm_alloc(hr_vm *vm, size_t count, size_t size);

/* Raises the limits in step with the size of the input. */
void hr_vm_allow(hr_vm *vm, size_t input_bytes);

/* A step is about the work of evaluating one name. Every loop spends, or else allocates. */
void hr_vm_spend(hr_vm *vm, uint64_t steps);

/* Pays for a fast pass, such as a comparison, over so many bytes. */
static inline void hr_vm_scan(hr_vm *vm, size_t bytes) {
    hr_vm_spend(vm, 1 + bytes / 16);
}

/* Every recursion lies between these two. */
void hr_vm_enter(hr_vm *vm);
static inline void hr_vm_leave(hr_vm *vm) {
    vm->depth--;
}

#endif
