/* `dcpctl run` runs a launcher beside a daemon. The daemon's standard input is a socket to this
 * process, the tether, and the daemon stops when that socket closes. */
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/dcpctl/commands.h"
#include "client/lib/embedded.h"
#include "common/base/machine.h"
#include "common/net/address.h"

enum {
    EXIT_CANNOT_RUN = 127,
    EXIT_SIGNAL = 128,
    RESTART_MS = 1000,
};

static const int forwarded[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM};

struct run {
    char address[sizeof(struct sockaddr_un) + 8];
    sigset_t awaited, inherited;
    pid_t daemon, launcher; /* 0 unless it is running */
    int tether;
    int daemon_status, launcher_status;
    uint64_t started_ms;
};

static int spawn(const struct run *run, pid_t *pid, char *const *words, int input) {
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t files;
    posix_spawnattr_init(&attributes);
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_setsigmask(&attributes, &run->inherited);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSIGMASK | (input >= 0 ? POSIX_SPAWN_SETSID : 0));
    int r = input >= 0 ? posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO) : 0;
    if (r == 0)
        r = posix_spawnp(pid, words[0], &files, &attributes, words, environ);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return -r;
}

static void cut_tether(struct run *run) {
    if (run->tether >= 0)
        close(run->tether);
    run->tether = -1;
}

/* Returns once the daemon listens. */
static int start_daemon(struct run *run, struct error *err) {
    char found[PATH_MAX], *program = (char *)embedded_program(found), ready;
    int ends[2];
    cut_tether(run);
    run->started_ms = now_ms();
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return error_system(err, -errno, "starting dcpd");
    run->tether = ends[0];
    int r = spawn(run, &run->daemon,
                  (char *[]){program, "--tethered", "--listen", run->address, NULL}, ends[1]);
    close(ends[1]);
    if (r < 0)
        return error_system(err, r, "starting %s (DCPD_PROGRAM names the daemon's file)", program);
    if (TEMP_FAILURE_RETRY(read(run->tether, &ready, 1)) != 1)
        return error_set(err, -EIO, "%s did not start; its reason is above", program);
    return 0;
}

/* As a container's first process, dcpctl also inherits orphans, and reaps them here. */
static void reap(struct run *run) {
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (pid == run->launcher) {
            run->launcher = 0;
            run->launcher_status = status;
        } else if (pid == run->daemon) {
            run->daemon = 0;
            run->daemon_status = status;
        }
    }
}

static void supervise(struct run *run) {
    while (run->launcher) {
        siginfo_t info;
        struct error err;
        int number = run->daemon ? sigwaitinfo(&run->awaited, &info)
                                 : sigtimedwait(&run->awaited, &info, &(struct timespec){1, 0});
        /* A signal from the terminal has reached the launcher already. */
        if (number > 0 && number != SIGCHLD && info.si_code != SI_KERNEL)
            kill(run->launcher, number);
        reap(run);
        if (!run->launcher || run->daemon || now_ms() - run->started_ms < RESTART_MS)
            continue;
        fputs("dcpctl: dcpd has died; starting another\n", stderr);
        if (start_daemon(run, &err) < 0)
            fprintf(stderr, "dcpctl: %s\n", err.message);
    }
}

/* Stops the daemon and waits for its flush. Only Ctrl-C ends the wait early, and the daemon then
 * goes on alone. */
static bool await_flush(struct run *run) {
    cut_tether(run);
    for (reap(run); run->daemon; reap(run)) {
        siginfo_t info;
        if (sigwaitinfo(&run->awaited, &info) == SIGINT && info.si_code == SI_KERNEL)
            return false;
    }
    return run->daemon_status == 0;
}

static void block_signals(struct run *run) {
    signal(SIGCHLD, SIG_DFL);
    sigemptyset(&run->awaited);
    sigaddset(&run->awaited, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(forwarded); i++)
        sigaddset(&run->awaited, forwarded[i]);
    sigprocmask(SIG_BLOCK, &run->awaited, &run->inherited);
}

int command_run(const struct arguments *arguments, struct error *err) {
    struct run run = {.tether = -1};
    struct sockaddr_un address;
    int r = arguments->address ? address_parse(arguments->address, &address, err)
                               : address_default(DAEMON_TETHERED, &address, err);
    if (r < 0)
        return r;
    struct buffer path = {0};
    path_spell_out(&path, address.sun_path);
    r = address_parse(buffer_text(&path), &address, err);
    buffer_free(&path);
    snprintf(run.address, sizeof run.address, "unix:%s", address.sun_path);
    block_signals(&run);
    if (r < 0 || (r = start_daemon(&run, err)) < 0)
        return r;
    setenv("DCPD_ADDRESS", run.address, true);
    if (arguments->job)
        setenv("DCPD_JOB", arguments->job, true);
    if ((r = spawn(&run, &run.launcher, arguments->words.at + 1, -1)) < 0)
        fprintf(stderr, "dcpctl: cannot run %s: %s\n",
                show_text(span_of(arguments->words.at[1])).text, strerror(-r));
    supervise(&run);
    bool flushed = await_flush(&run);
    if (!flushed)
        fputs("dcpctl: dcpd has not stopped cleanly, so the last steps may not be on storage; "
              "`dcpctl list` shows those that are\n",
              stderr);
    if (!arguments->address && !run.daemon) {
        char lock[sizeof run.address + 8];
        snprintf(lock, sizeof lock, "%s.lock", address.sun_path);
        unlink(lock);
    }
    if (r < 0)
        return EXIT_CANNOT_RUN;
    if (WIFSIGNALED(run.launcher_status))
        return EXIT_SIGNAL + WTERMSIG(run.launcher_status);
    return WEXITSTATUS(run.launcher_status) ? WEXITSTATUS(run.launcher_status) : !flushed;
}
