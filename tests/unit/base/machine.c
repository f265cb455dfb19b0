/* Memory and cores, from a made-up /proc and /sys. */
#include <ftw.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/machine.h"
#include "unit.h"

static void put(const char *root, const char *name, const char *text) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

static int make_root(void **state) {
    *state = strdup("/tmp/headrace-XXXXXX");
    if (!*state || !mkdtemp(*state)) return -1;
    put(*state, "proc/meminfo", "MemTotal: 900 kB\nMemFree: 10 kB\nMemAvailable:   800 kB\n");
    return 0;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static int remove_root(void **state) {
    int result = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

static void no_cgroup(void **state) {
    assert_int_equal(hr_available_memory(*state), 800 * HR_KIB);
}

static void an_ancestor_limits_and_page_cache_is_free(void **state) {
    put(*state, "proc/self/cgroup", "0::/user/app\n");
    put(*state, "sys/fs/cgroup/user/app/memory.max", "max\n");
    put(*state, "sys/fs/cgroup/user/memory.max", "5000\n");
    put(*state, "sys/fs/cgroup/user/memory.current", "4000\n");
    put(*state, "sys/fs/cgroup/user/memory.stat",
        "anon 1000\ninactive_file 2000\nactive_file 500\n");
    assert_int_equal(hr_available_memory(*state), 3500);
    put(*state, "sys/fs/cgroup/user/app/memory.high", "3000\n");
    assert_int_equal(hr_available_memory(*state), 3000);
}

static void version_1_in_a_container(void **state) {
    put(*state, "proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/docker/1\n1:memory:/docker/1\n");
    put(*state, "sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
    put(*state, "sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
    put(*state, "sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 1000\n");
    assert_int_equal(hr_available_memory(*state), 7000);
    put(*state, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
    put(*state, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    assert_int_equal(hr_usable_cores(*state), 1);
}

static void cores_follow_quota_and_siblings(void **state) {
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    if (CPU_COUNT(&allowed) < 2) skip();
    put(*state, "proc/self/cgroup", "0::/\n");
    put(*state, "sys/fs/cgroup/cpu.max", "150000 100000\n");
    assert_int_equal(hr_usable_cores(*state), 1);
    put(*state, "sys/fs/cgroup/cpu.max", "max 100000\n");
    assert_int_equal(hr_usable_cores(*state), CPU_COUNT(&allowed));
    for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        char name[80];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%u/topology/thread_siblings_list",
                 cpu);
        if (CPU_ISSET(cpu, &allowed)) put(*state, name, "0-1023\n");
    }
    assert_int_equal(hr_usable_cores(*state), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(no_cgroup, make_root, remove_root),
        cmocka_unit_test_setup_teardown(an_ancestor_limits_and_page_cache_is_free, make_root,
                                        remove_root),
        cmocka_unit_test_setup_teardown(version_1_in_a_container, make_root, remove_root),
        cmocka_unit_test_setup_teardown(cores_follow_quota_and_siblings, make_root, remove_root),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
