/* How much memory there is, and how much of it is free. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/* Returns the machine's memory in bytes, or the limit of the tightest cgroup around this
 * process. */
uint64_t machine_memory(void);

/* Returns the bytes that this process and `other`, which may be 0, can still take. This is the
 * least that the machine, their cgroups or else their Slurm job leave, each less a margin, so it
 * may be negative. */
int64_t memory_to_spare(pid_t other);
