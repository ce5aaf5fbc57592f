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

#include "common/base/cgroup.h"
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

bool read_first_line(const char *path, char *text, int size) {
    FILE *stream = fopen(path, "re");
    bool found = stream && fgets(text, size, stream);
    if (stream)
        fclose(stream);
    return found;
}

struct process_file process_file(pid_t pid, const char *name) {
    struct process_file path;
    snprintf(path.text, sizeof path.text, "/proc/%d/%s", pid, name);
    if (!pid)
        snprintf(path.text, sizeof path.text, "/proc/self/%s", name);
    return path;
}

static int64_t cpus_of(const char *group) {
    uint64_t quota =
        cgroup_number(group, "cpu.max", 0) + cgroup_number(group, "cpu.cfs_quota_us", 0);
    uint64_t period =
        cgroup_number(group, "cpu.max", 1) + cgroup_number(group, "cpu.cfs_period_us", 0);
    return quota && period ? (int64_t)divide_up(quota, period) : CGROUP_UNLIMITED;
}

unsigned machine_node_cpus(void) {
    static _Atomic unsigned known;
    if (!known) {
        int64_t quota = cgroup_least(0, "cpu", cpus_of), online = sysconf(_SC_NPROCESSORS_ONLN);
        known = (unsigned)MAX(MIN(quota, online), 1);
    }
    return known;
}

unsigned machine_cpus(void) {
    cpu_set_t set;
    unsigned all = machine_node_cpus();
    return sched_getaffinity(0, sizeof set, &set) == 0 ? MIN((unsigned)CPU_COUNT(&set), all) : all;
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
    if (!read_first_line("/proc/sys/kernel/random/boot_id", boot, sizeof boot) ||
        stat("/proc/self/ns/pid", &space) < 0)
        return 0;
    return hash_short(span_of(boot)) + space.st_ino;
}

bool process_is_dead(uint64_t pid_space, uint32_t pid) {
    if (!pid_space || !pid || pid > INT_MAX || pid_space != machine_pid_space())
        return false;
    if (kill((pid_t)pid, 0) < 0)
        return errno == ESRCH;
    /* A zombie is dead too. A container's first process may never reap its orphans. */
    char status[256];
    bool found = read_first_line(process_file((pid_t)pid, "stat").text, status, sizeof status);
    const char *name_end = found ? strrchr(status, ')') : NULL;
    return name_end && strncmp(name_end, ") Z", 3) == 0;
}
