#include "common/base/machine.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/base/hash.h"

uint64_t now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000 + (uint64_t)time.tv_nsec / 1000;
}

uint64_t now_ms(void) {
    return now_us() / 1000;
}

void condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

int condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t deadline_ms) {
    struct timespec time = {(time_t)(deadline_ms / 1000), (long)(deadline_ms % 1000) * 1000000};
    return pthread_cond_timedwait(condition, mutex, &time);
}

int thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    /* Faults must still reach the host program's crash handler. */
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int r = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return -r;
}

static bool read_line(const char *path, char *text, int size) {
    FILE *stream = fopen(path, "re");
    bool found = stream && fgets(text, size, stream);
    if (stream)
        fclose(stream);
    return found;
}

/* A number from a cgroup's file, or 0 if it has none there. */
static uint64_t read_number(const char *group, const char *file, unsigned word) {
    char path[2 * PATH_MAX], text[64], *rest = text;
    snprintf(path, sizeof path, "%s/%s", group, file);
    bool found = read_line(path, text, sizeof text);
    while (found && word--)
        rest += strcspn(rest, " ");
    return found && *rest != '-' ? strtoull(rest, NULL, 10) : 0;
}

static uint64_t memory_of(const char *group) {
    return read_number(group, "memory.max", 0) + read_number(group, "memory.limit_in_bytes", 0);
}

static uint64_t cpus_of(const char *group) {
    uint64_t quota = read_number(group, "cpu.max", 0) + read_number(group, "cpu.cfs_quota_us", 0);
    uint64_t period = read_number(group, "cpu.max", 1) + read_number(group, "cpu.cfs_period_us", 0);
    return period ? divide_up(quota, period) : 0;
}

static bool has_controller(const char *list, const char *controller) {
    char padded[PATH_MAX], wanted[32];
    snprintf(padded, sizeof padded, ",%s,", list);
    snprintf(wanted, sizeof wanted, ",%s,", controller);
    return strstr(padded, wanted);
}

/* The least of `least` and the limits of the cgroups around this process, of version 2 or 1. */
static uint64_t cgroup_limit(const char *controller, uint64_t (*limit_of)(const char *group),
                             uint64_t least) {
    FILE *stream = fopen("/proc/self/cgroup", "re");
    char line[PATH_MAX], group[PATH_MAX + 64];
    while (stream && fgets(line, sizeof line, stream)) {
        char *rest = line + strcspn(line, ":") + 1, *list = strsep(&rest, ":");
        if (!rest || (*list && !has_controller(list, controller)))
            continue;
        int top = snprintf(group, sizeof group, "/sys/fs/cgroup/%s", *list ? controller : "");
        snprintf(group + top, sizeof group - (size_t)top, "%s", strsep(&rest, "\n"));
        for (char *end = group + strlen(group); end && end >= group + top;
             end = strrchr(group, '/')) {
            *end = '\0';
            uint64_t limit = limit_of(group);
            least = limit ? MIN(least, limit) : least;
        }
    }
    if (stream)
        fclose(stream);
    return least;
}

unsigned machine_node_cpus(void) {
    static _Atomic unsigned known;
    if (!known)
        known =
            (unsigned)cgroup_limit("cpu", cpus_of, (uint64_t)MAX(sysconf(_SC_NPROCESSORS_ONLN), 1));
    return known;
}

unsigned machine_cpus(void) {
    cpu_set_t set;
    unsigned all = machine_node_cpus();
    return sched_getaffinity(0, sizeof set, &set) == 0 ? MIN((unsigned)CPU_COUNT(&set), all) : all;
}

uint64_t machine_memory(void) {
    return cgroup_limit("memory", memory_of,
                        (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE));
}

uint64_t random_u64(void) {
    uint64_t value;
    ssize_t got;
    do
        got = getrandom(&value, sizeof value, 0);
    while (got < 0 && errno == EINTR);
    if (got == sizeof value)
        return value;
    /* Ids need only be distinct, not secret. */
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return ((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec) ^
           ((uint64_t)getpid() << 42);
}

uint64_t machine_pid_space(void) {
    char boot[64];
    struct stat space;
    if (!read_line("/proc/sys/kernel/random/boot_id", boot, sizeof boot) ||
        stat("/proc/self/ns/pid", &space) < 0)
        return 0;
    return hash_short(span_of(boot)) + space.st_ino;
}

bool process_is_dead(uint64_t pid_space, uint32_t pid) {
    if (!pid_space || !pid || pid > INT_MAX || pid_space != machine_pid_space())
        return false;
    if (kill((pid_t)pid, 0) < 0)
        return errno == ESRCH;
    /* A container's first process may never collect its orphans. */
    char path[32], status[256];
    snprintf(path, sizeof path, "/proc/%u/stat", pid);
    const char *name_end = read_line(path, status, sizeof status) ? strrchr(status, ')') : NULL;
    return name_end && strncmp(name_end, ") Z", 3) == 0;
}
