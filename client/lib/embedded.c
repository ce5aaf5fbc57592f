#include "client/lib/embedded.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/base/util.h"

int embedded_lock(const char *socket_path, uint64_t timeout_ms, struct error *err) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.start", socket_path);
    int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (lock < 0)
        return error_system(err, -errno, "creating %s", path);
    for (uint64_t deadline = now_ms() + timeout_ms; flock(lock, LOCK_EX | LOCK_NB) < 0;) {
        if (errno != EWOULDBLOCK || now_ms() > deadline) {
            int r = error_system(err, errno == EWOULDBLOCK ? -ETIMEDOUT : -errno,
                                 "waiting for %s while another process starts dcpd", path);
            close(lock);
            return r;
        }
        usleep(1000);
    }
    return lock;
}

void embedded_unlock(int lock) {
    flock(lock, LOCK_UN);
    close(lock);
}

const char *embedded_program(char *found) {
    static const char *const relative[] = {"dcpd", "../bin/dcpd", "../../bin/dcpd"};
    const char *chosen = getenv("DCPD_PROGRAM");
    if (chosen && *chosen)
        return chosen;
    Dl_info library;
    const char *slash = dladdr(relative, &library) ? strrchr(library.dli_fname, '/') : NULL;
    for (size_t i = 0; slash && i < COUNT_OF(relative); i++) {
        snprintf(found, PATH_MAX, "%.*s/%s", (int)(slash - library.dli_fname), library.dli_fname,
                 relative[i]);
        if (access(found, X_OK) == 0)
            return found;
    }
    return "dcpd";
}

static int spawn(pid_t *pid, const char *program, const char *socket_path, int output) {
    char listen[PATH_MAX];
    snprintf(listen, sizeof listen, "unix:%s", socket_path);
    char *arguments[] = {(char *)program, "--embedded", "--listen", listen, NULL};
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t files;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    posix_spawn_file_actions_init(&files);
    int r = posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
    for (int file = STDIN_FILENO; r == 0 && file <= STDOUT_FILENO; file++)
        r = posix_spawn_file_actions_addopen(&files, file, "/dev/null", O_RDWR, 0);
    if (r == 0)
        r = posix_spawnp(pid, program, &files, &attributes, arguments, environ);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return -r;
}

/* Reads until the daemon closes its standard error, which it does once it listens or has failed.
 * Returns false at the timeout. */
static bool read_error_output(int pipe, char *text, size_t size, uint64_t timeout_ms) {
    uint64_t deadline = now_ms() + timeout_ms;
    for (size_t used = 0; now_ms() < deadline;) {
        if (poll(&(struct pollfd){pipe, POLLIN, 0}, 1, 100) <= 0)
            continue;
        ssize_t got = TEMP_FAILURE_RETRY(read(pipe, text + used, size - 1 - used));
        if (got <= 0) {
            text[used && text[used - 1] == '\n' ? used - 1 : used] = '\0';
            return true;
        }
        used += (size_t)got;
    }
    return false;
}

int embedded_start(const char *socket_path, uint64_t timeout_ms, struct error *err) {
    char found[PATH_MAX], output[768] = "";
    const char *program = embedded_program(found);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_system(err, -errno, "starting dcpd");
    pid_t pid = 0;
    int r = spawn(&pid, program, socket_path, ends[1]);
    close(ends[1]);
    if (r < 0) {
        close(ends[0]);
        return error_system(err, r, "starting %s (DCPD_PROGRAM names the daemon's file)", program);
    }
    bool ended = read_error_output(ends[0], output, sizeof output, timeout_ms);
    close(ends[0]);
    if (!ended)
        kill(pid, SIGKILL);
    /* A program that ignores SIGCHLD gets no exit status. A failed start then shows when it
     * connects. */
    int status = 0;
    TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    if (ended && status == 0)
        return 0;
    return error_set(err, -EIO, "%s did not start: %s", program,
                     *output ? output : "it gave no reason");
}
