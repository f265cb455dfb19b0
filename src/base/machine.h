/* What Linux lets this process have. `root` stands in front of /proc and /sys: "" but in tests. */
#ifndef HR_BASE_MACHINE_H
#define HR_BASE_MACHINE_H

#include "base/base.h"

/* Bytes that the process can still take without swapping or passing a cgroup's limit. Page cache
 * counts as free. 0 if Linux does not say. */
uint64_t hr_available_memory(const char *root);

/* Physical cores that the affinity mask and the cgroup's quota allow; at least 1. */
uint32_t hr_usable_cores(const char *root);

uint64_t hr_resident_bytes(void);
uint64_t hr_peak_resident_bytes(void);

/* At least hr_resident_bytes, but without its jitter: the same whenever the same command gets here.
 */
uint64_t hr_steady_resident_bytes(void);

/* Gives the heap's free pages back to the system. */
void hr_trim_heap(void);

#if defined(__x86_64__)
/* Linux gives a process AMX's registers only on request. */
bool hr_request_amx(void);
#elif defined(__aarch64__)
bool hr_has_dot_product(void);
#endif

#endif
