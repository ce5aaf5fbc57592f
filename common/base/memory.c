#include "common/base/memory.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/cgroup.h"
#include "common/base/machine.h"
#include "common/base/util.h"

#define MARGIN_MAX ((int64_t)(16 * KIB * MIB))

static int64_t physical_memory(void) {
    return (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

/* The margin allows for a trainer's use going up and down between two measurements. */
static int64_t margin_of(int64_t limit) {
    return MIN(limit / 10, MARGIN_MAX);
}

/* Returns the sum of the numbers after these two words, in a file whose lines each start with a
 * word. */
static int64_t sum_of_lines(const char *path, const char *word, const char *other_word) {
    FILE *stream = fopen(path, "re");
    char line[256];
    int64_t sum = 0;
    while (stream && fgets(line, sizeof line, stream)) {
        char *rest = line, *first = strsep(&rest, " ");
        if (rest && (strcmp(first, word) == 0 || strcmp(first, other_word) == 0))
            sum += strtoll(rest, NULL, 10);
    }
    if (stream)
        fclose(stream);
    return sum;
}

static int64_t limit_of(const char *group) {
    static const char *const files[] = {"memory.max", "memory.high", "memory.limit_in_bytes"};
    int64_t least = CGROUP_UNLIMITED;
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        uint64_t limit = cgroup_number(group, files[i], 0);
        if (limit && limit < (uint64_t)physical_memory())
            least = MIN(least, (int64_t)limit);
    }
    return least;
}

uint64_t machine_memory(void) {
    int64_t limit = cgroup_least(0, "memory", limit_of);
    return (uint64_t)MIN(limit, physical_memory());
}

/* The kernel counts the page cache as used, but can reclaim it, so it counts as spare here. */
static int64_t spare_in_cgroup(const char *group) {
    int64_t limit = limit_of(group);
    if (limit == CGROUP_UNLIMITED)
        return limit;
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/memory.stat", group);
    int64_t used = (int64_t)cgroup_number(group, "memory.current", 0);
    int64_t cache = used ? sum_of_lines(path, "active_file", "inactive_file")
                         : sum_of_lines(path, "total_active_file", "total_inactive_file");
    used += (int64_t)cgroup_number(group, "memory.usage_in_bytes", 0);
    return limit - margin_of(limit) - (used - cache);
}

/* Returns the number in a variable with which the process was started, or 0. */
static int64_t variable_of(pid_t pid, const char *name) {
    FILE *stream = fopen(process_file(pid, "environ").text, "re");
    char *entry = NULL;
    size_t room = 0, length = strlen(name);
    int64_t number = 0;
    while (stream && !number && getdelim(&entry, &room, '\0', stream) > 0)
        if (strncmp(entry, name, length) == 0 && entry[length] == '=')
            number = strtoll(entry + length + 1, NULL, 10);
    free(entry);
    if (stream)
        fclose(stream);
    return number > 0 && number <= UINT32_MAX ? number : 0;
}

static int64_t slurm_limit(pid_t pid) {
    static const char *const factors[][2] = {{"SLURM_MEM_PER_NODE", NULL},
                                             {"SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"},
                                             {"SLURM_MEM_PER_GPU", "SLURM_GPUS_ON_NODE"}};
    for (size_t i = 0; i < COUNT_OF(factors); i++) {
        uint64_t mebibytes = (uint64_t)variable_of(pid, factors[i][0]);
        if (mebibytes && factors[i][1])
            mebibytes *= (uint64_t)variable_of(pid, factors[i][1]);
        if (mebibytes && mebibytes < (uint64_t)physical_memory() / MIB)
            return (int64_t)(mebibytes * MIB);
    }
    return 0;
}

/* Adds up the job's processes, counting once the pages that a data loader's workers share. A
 * process that has set its title may have lost its variables, so the process `known` counts in any
 * case. */
static int64_t used_by_slurm_job(int64_t job, pid_t known) {
    DIR *processes = opendir("/proc");
    int64_t kibibytes = 0;
    for (const struct dirent *entry; processes && (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && (pid == known || variable_of(pid, "SLURM_JOB_ID") == job))
            kibibytes +=
                sum_of_lines(process_file(pid, "smaps_rollup").text, "Pss_Anon:", "Pss_Shmem:");
    }
    if (processes)
        closedir(processes);
    return kibibytes * (int64_t)KIB;
}

/* Uses Slurm's variables, since a container may hide the job's cgroup. If the job is over its limit
 * and still alive, the limit is not enforced. */
static int64_t spare_in_slurm_job(pid_t other) {
    pid_t pid = variable_of(other, "SLURM_JOB_ID") ? other : 0;
    int64_t job = variable_of(pid, "SLURM_JOB_ID"), limit = job ? slurm_limit(pid) : 0;
    int64_t used = limit ? used_by_slurm_job(job, other) : 0;
    return used < limit ? limit - margin_of(limit) - used : CGROUP_UNLIMITED;
}

int64_t memory_to_spare(pid_t other) {
    int64_t own = cgroup_least(0, "memory", spare_in_cgroup);
    int64_t others = other ? cgroup_least(other, "memory", spare_in_cgroup) : own;
    if (others == CGROUP_UNLIMITED)
        others = spare_in_slurm_job(other);
    int64_t available = sum_of_lines("/proc/meminfo", "MemAvailable:", "") * (int64_t)KIB;
    int64_t on_machine = available ? available - margin_of(physical_memory()) : CGROUP_UNLIMITED;
    return MIN(MIN(own, others), on_machine);
}
