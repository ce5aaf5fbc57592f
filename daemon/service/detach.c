#include "daemon/service/detach.h"

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/base/util.h"

#define LOG_MAX (8 * MIB)
#define LOG_KEPT_SECONDS (7L * 24 * 3600)

static int ready_pipe = -1;

static void close_inherited(void) {
    DIR *descriptors = opendir("/proc/self/fd");
    for (const struct dirent *entry; descriptors && (entry = readdir(descriptors));) {
        int descriptor = (int)strtol(entry->d_name, NULL, 10);
        if (descriptor > STDERR_FILENO && descriptor != dirfd(descriptors))
            close(descriptor);
    }
    if (descriptors)
        closedir(descriptors);
}

/* The daemon serves all of the node's ranks, not only the one that happened to start it. */
static void drop_rank_settings(void) {
    cpu_set_t all;
    memset(&all, 0xff, sizeof all);
    sched_setaffinity(0, sizeof all, &all);
    /* MIG instances can be reached only through this variable. */
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && !strstr(visible, "MIG-"))
        unsetenv("CUDA_VISIBLE_DEVICES");
}

int detach(struct error *err) {
    close_inherited();
    int ends[2];
    pid_t child = pipe2(ends, O_CLOEXEC) < 0 ? -1 : fork();
    if (child < 0)
        return error_system(err, -errno, "detaching");
    if (child > 0) {
        char byte;
        close(ends[1]);
        _exit(TEMP_FAILURE_RETRY(read(ends[0], &byte, 1)) == 1 ? 0 : 1);
    }
    close(ends[0]);
    ready_pipe = ends[1];
    setsid();
    signal(SIGHUP, SIG_IGN);
    drop_rank_settings();
    return 0;
}

void detach_ready(const char *log_path) {
    struct stat status;
    bool large = stat(log_path, &status) == 0 && (uint64_t)status.st_size > LOG_MAX;
    int nothing = open("/dev/null", O_RDWR);
    int log = open(log_path, O_WRONLY | O_CREAT | O_APPEND | (large ? O_TRUNC : 0), 0600);
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDOUT_FILENO);
    dup2(log < 0 ? nothing : log, STDERR_FILENO);
    close(nothing);
    if (log >= 0)
        close(log);
    (void)!write(ready_pipe, "", 1);
    close(ready_pipe);
}

/* A daemon holds its socket's lock file for as long as it runs. */
static void remove_if_gone(const char *log_path) {
    static const char *const endings[] = {".log", ".start", "", ".lock"};
    char path[PATH_MAX];
    int socket_length = (int)(strlen(log_path) - strlen(".log"));
    snprintf(path, sizeof path, "%.*s.lock", socket_length, log_path);
    int lock = open(path, O_RDWR | O_CLOEXEC);
    bool gone = lock < 0 ? errno == ENOENT : flock(lock, LOCK_EX | LOCK_NB) == 0;
    for (size_t i = 0; gone && i < COUNT_OF(endings); i++) {
        snprintf(path, sizeof path, "%.*s%s", socket_length, log_path, endings[i]);
        unlink(path);
    }
    if (lock >= 0)
        close(lock);
}

void detach_remove_old_files(const char *own_socket) {
    char pattern[PATH_MAX];
    const char *slash = strrchr(own_socket, '/');
    snprintf(pattern, sizeof pattern, "%.*sembedded-*.sock.log",
             slash ? (int)(slash + 1 - own_socket) : 0, own_socket);
    glob_t logs;
    if (glob(pattern, 0, NULL, &logs) != 0)
        return;
    for (size_t i = 0; i < logs.gl_pathc; i++) {
        struct stat status;
        if (stat(logs.gl_pathv[i], &status) == 0 && time(NULL) - status.st_mtime > LOG_KEPT_SECONDS)
            remove_if_gone(logs.gl_pathv[i]);
    }
    globfree(&logs);
}
