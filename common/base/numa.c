#include "common/base/numa.h"

#include <linux/mempolicy.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/base/util.h"

enum {
    WORD_BITS = 64,
    MAX_NODES = 1024
};

/* The policy belongs to the memfd, so it holds whichever process touches a page. */
static bool set_policy(void *data, size_t size, int node) {
    uint64_t nodes[MAX_NODES / WORD_BITS] = {0};
    nodes[node / WORD_BITS] = (uint64_t)1 << node % WORD_BITS;
    return syscall(SYS_mbind, data, size, MPOL_PREFERRED, nodes, MAX_NODES + 1, MPOL_MF_MOVE) == 0;
}

/* Reads the node's CPUs, which the kernel lists as in "0-15,32-47". */
static bool read_cpus(int node, cpu_set_t *cpus) {
    char path[64], list[4096];
    snprintf(path, sizeof path, "/sys/devices/system/node/node%d/cpulist", node);
    if (!read_first_line(path, list, sizeof list))
        return false;
    CPU_ZERO(cpus);
    for (char *at = list; *at >= '0' && *at <= '9'; at += *at == ',') {
        unsigned long first = strtoul(at, &at, 10);
        unsigned long last = *at == '-' ? strtoul(at + 1, &at, 10) : first;
        for (unsigned long cpu = first; cpu <= last && cpu < CPU_SETSIZE; cpu++)
            CPU_SET(cpu, cpus);
    }
    return true;
}

void numa_place_begin(struct numa_placement *placement, void *data, size_t size, int node) {
    cpu_set_t cpus;
    /* Containers' default seccomp profiles deny mbind(). A page then goes to the node of the
     * thread that first touches it. */
    placement->thread_moved =
        node >= 0 && node < MAX_NODES && !set_policy(data, size, node) && read_cpus(node, &cpus) &&
        sched_getaffinity(0, sizeof cpus, &placement->earlier_affinity) == 0 &&
        sched_setaffinity(0, sizeof cpus, &cpus) == 0;
}

void numa_place_end(const struct numa_placement *placement) {
    if (placement->thread_moved)
        sched_setaffinity(0, sizeof placement->earlier_affinity, &placement->earlier_affinity);
}
