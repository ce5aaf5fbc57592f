#include "common/base/machine.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "common/base/util.h"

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

unsigned machine_cpus(void) {
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set) == 0)
        return (unsigned)CPU_COUNT(&set);
    return (unsigned)MAX(sysconf(_SC_NPROCESSORS_ONLN), 1);
}

/* The least of the limits in `file` from `group` up to the top of the hierarchy. Shortens `group`.
 */
static uint64_t cgroup_limit(const char *mount, char *group, const char *file) {
    uint64_t least = UINT64_MAX;
    for (;;) {
        char path[2 * PATH_MAX], text[32];
        snprintf(path, sizeof path, "%s%s/%s", mount, group, file);
        FILE *stream = fopen(path, "re");
        if (stream) {
            uint64_t limit = fgets(text, sizeof text, stream) ? strtoull(text, NULL, 10) : 0;
            if (limit)
                least = MIN(least, limit);
            fclose(stream);
        }
        char *slash = strrchr(group, '/');
        if (!slash)
            return least;
        *slash = '\0';
    }
}

uint64_t machine_memory(void) {
    uint64_t least = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    FILE *stream = fopen("/proc/self/cgroup", "re");
    if (!stream)
        return least;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, stream)) {
        line[strcspn(line, "\n")] = '\0';
        char *version1 = strstr(line, ":memory:");
        uint64_t limit = UINT64_MAX;
        if (strncmp(line, "0::", 3) == 0)
            limit = cgroup_limit("/sys/fs/cgroup", line + 3, "memory.max");
        else if (version1)
            limit = cgroup_limit("/sys/fs/cgroup/memory", version1 + 8, "memory.limit_in_bytes");
        least = MIN(least, limit);
    }
    fclose(stream);
    return least;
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
