/* The control groups around a process, of version 2 or 1. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/* What a `measure` function returns for a group that sets no limit. */
#define CGROUP_UNLIMITED INT64_MAX

/* Calls `measure` with the folder of each group around the process, and returns the least result. A
 * `pid` of 0 means this process. */
int64_t cgroup_least(pid_t pid, const char *controller, int64_t (*measure)(const char *group));

/* Returns the number at position `word` of the file's first line, or 0. */
uint64_t cgroup_number(const char *group, const char *file, unsigned word);
