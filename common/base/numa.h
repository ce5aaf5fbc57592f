/* Putting shared memory on one NUMA node. */
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <stddef.h>

struct numa_placement {
    bool thread_moved;
    cpu_set_t earlier_affinity;
};

/* Until numa_place_end(), the pages of this range that this thread touches go to the NUMA node if
 * possible. Does nothing if `node` is negative. */
void numa_place_begin(struct numa_placement *placement, void *data, size_t size, int node);
void numa_place_end(const struct numa_placement *placement);
