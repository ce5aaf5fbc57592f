/* The control groups around a process, of version 2 or 1. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/* What a `measure` gives for a group that sets no limit. */
#define CGROUP_UNLIMITED INT64_MAX

/* The least that `measure` gives for the folder of any group around the process, which is this one
 * if `pid` is 0. */
int64_t cgroup_least(pid_t pid, const char *controller, int64_t (*measure)(const char *group));

/* The number that is this word of the file's first line, or 0. */
uint64_t cgroup_number(const char *group, const char *file, unsigned word);
