#include "base/machine.h"

#include <limits.h>
#include <malloc.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#define UNKNOWN UINT64_MAX

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s/%s", folder, name);
    return length < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* The number at index `skip` after `key`, on the first line that starts with it. */
static uint64_t read_field(const char *folder, const char *name, const char *key, int skip) {
    FILE *file = open_in(folder, name);
    if (!file) return UNKNOWN;
    uint64_t value = UNKNOWN;
    char line[256];
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0) continue;
        char *at = line + strlen(key), *end = at;
        for (int i = 0; i <= skip; i++, at = end) {
            long long number = strtoll(at, &end, 10);
            value = end > at && number >= 0 ? (uint64_t)number : UNKNOWN; /* "max" and -1 too */
        }
        break;
    }
    fclose(file);
    return value;
}

static uint64_t read_number(const char *folder, const char *name, const char *key) {
    return read_field(folder, name, key, 0);
}

static uint64_t or_zero(uint64_t value) {
    return value == UNKNOWN ? 0 : value;
}

static bool lists(char *controllers, const char *name) {
    for (const char *item; (item = strsep(&controllers, ","));)
        if (strcmp(item, name) == 0) return true;
    return false;
}

/* The least `limit` over the process's cgroup and its ancestors. A controller of "" means cgroup
 * v2. A container mounts its own group at the top, where the walk ends. */
static uint64_t tightest(const char *root, const char *controller,
                         uint64_t (*limit)(const char *group)) {
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file) return UNKNOWN;
    uint64_t least = UNKNOWN;
    char line[PATH_MAX / 2], group[PATH_MAX];
    while (fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        if (!path || !lists(controllers, controller)) continue;
        for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
            *end = '\0';
            snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s%s", root, controller, path);
            uint64_t value = limit(group);
            least = HR_MIN(least, value);
        }
    }
    fclose(file);
    return least;
}

static uint64_t room_under(uint64_t limit, uint64_t used, uint64_t active, uint64_t inactive) {
    if (limit == UNKNOWN) return UNKNOWN;
    uint64_t cached = or_zero(active) + or_zero(inactive);
    uint64_t held = or_zero(used) > cached ? used - cached : 0;
    return limit > held ? limit - held : 1;
}

static uint64_t memory_room_v2(const char *group) {
    uint64_t hard = read_number(group, "memory.max", "");
    uint64_t soft = read_number(group, "memory.high", "");
    return room_under(HR_MIN(hard, soft), read_number(group, "memory.current", ""),
                      read_number(group, "memory.stat", "active_file "),
                      read_number(group, "memory.stat", "inactive_file "));
}

static uint64_t memory_room_v1(const char *group) {
    return room_under(read_number(group, "memory.limit_in_bytes", ""),
                      read_number(group, "memory.usage_in_bytes", ""),
                      read_number(group, "memory.stat", "total_active_file "),
                      read_number(group, "memory.stat", "total_inactive_file "));
}

uint64_t hr_available_memory(const char *root) {
    uint64_t machine = or_zero(read_number(root, "proc/meminfo", "MemAvailable:")) * HR_KIB;
    uint64_t v2 = tightest(root, "", memory_room_v2), v1 = tightest(root, "memory", memory_room_v1);
    return HR_MIN(machine, HR_MIN(v1, v2));
}

/* Rounds down: a thread that the quota stops in mid-task holds up all the others. */
static uint64_t cores_of(uint64_t quota, uint64_t period) {
    return quota == UNKNOWN || !or_zero(period) ? UNKNOWN : quota / period;
}

static uint64_t quota_v2(const char *group) {
    return cores_of(read_field(group, "cpu.max", "", 0), read_field(group, "cpu.max", "", 1));
}

static uint64_t quota_v1(const char *group) {
    return cores_of(read_number(group, "cpu.cfs_quota_us", ""),
                    read_number(group, "cpu.cfs_period_us", ""));
}

static uint64_t physical_cores(const char *root) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
    CPU_ZERO(&cores);
    for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        char name[80];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%u/topology/thread_siblings_list",
                 cpu);
        uint64_t first_sibling = read_number(root, name, "");
        CPU_SET(first_sibling < CPU_SETSIZE ? first_sibling : cpu, &cores);
    }
    return (uint64_t)CPU_COUNT(&cores);
}

uint32_t hr_usable_cores(const char *root) {
    uint64_t cores = physical_cores(root);
    uint64_t v2 = tightest(root, "", quota_v2), v1 = tightest(root, "cpu", quota_v1);
    cores = HR_MIN(cores, HR_MIN(v1, v2));
    return (uint32_t)HR_MAX(cores, 1);
}

uint64_t hr_resident_bytes(void) {
    return or_zero(read_number("", "proc/self/status", "VmRSS:")) * HR_KIB;
}

/* What varies is how much of the code is paged in, so that gets an allowance. */
uint64_t hr_steady_resident_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    uint64_t bytes = hr_round_up(heap.arena + heap.hblkhd, HR_MIB) + 16 * HR_MIB;
    while (bytes < hr_resident_bytes())
        bytes *= 2;
    return bytes;
}

uint64_t hr_peak_resident_bytes(void) {
    return or_zero(read_number("", "proc/self/status", "VmHWM:")) * HR_KIB;
}

void hr_trim_heap(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

#if defined(__x86_64__)

bool hr_request_amx(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

#elif defined(__aarch64__)

bool hr_has_dot_product(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

#endif
