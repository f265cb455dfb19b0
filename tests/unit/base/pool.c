#include <stdatomic.h>
#include <unistd.h>

#include "base/pool.h"
#include "unit.h"

enum { MOST_TASKS = 100 };

typedef struct job {
    int *runs; /* not atomic: the pool must order them */
} job;

static void count_run(const void *argument, uint32_t task) {
    ((const job *)argument)->runs[task]++;
}

static void each_task_runs_once(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (uint32_t threads = 1; threads <= 9; threads += 2) {
        hr_pool *pool = hr_pool_create(threads, NULL);
        assert_non_null(pool);
        for (int round = 0; round < 1000; round++) {
            int runs[MOST_TASKS + 1] = {0};
            uint32_t count = random_bits(&seed) % MOST_TASKS;
            if (round % 100 == 0) usleep(1000); /* lets the workers fall asleep */
            hr_pool_run(pool, count, count_run, &(job){runs});
            for (uint32_t task = 0; task <= MOST_TASKS; task++)
                assert_int_equal(runs[task], task < count);
        }
        hr_pool_destroy(pool);
    }
}

static void wait_for_the_other(const void *argument, uint32_t task) {
    atomic_uint *arrived = (atomic_uint *)argument;
    atomic_fetch_or(arrived, 1U << task);
    while (atomic_load(arrived) != 3)
        usleep(100);
}

static void sleeping_workers_wake(void **state) {
    (void)state;
    hr_pool *pool = hr_pool_create(2, NULL);
    usleep(20000);
    atomic_uint arrived = 0;
    hr_pool_run(pool, 2, wait_for_the_other, &arrived);
    assert_int_equal(atomic_load(&arrived), 3);
    hr_pool_destroy(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_task_runs_once),
                                       cmocka_unit_test(sleeping_workers_wake)};
    alarm(120); /* a lost wake-up hangs */
    return cmocka_run_group_tests(tests, NULL, NULL);
}
