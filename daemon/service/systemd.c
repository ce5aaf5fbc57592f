#include "daemon/service/systemd.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>
#define SD_JOURNAL_SUPPRESS_LOCATION
#include <systemd/sd-journal.h>

#include "common/base/symbols.h"

#define SYSTEMD_FUNCTIONS(X) \
    X(sd_pid_notify_with_fds) X(sd_listen_fds_with_names) X(sd_watchdog_enabled) X(sd_journal_sendv)

static struct { SYSTEMD_FUNCTIONS(SYMBOL_FIELD) } systemd;
static bool loaded, present, journal;
static uint64_t watchdog_us;

/* The variable is inherited by programs whose standard error leads elsewhere. */
static bool logs_to_journal(void) {
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    char own[48];
    if (!stream || fstat(STDERR_FILENO, &status) < 0)
        return false;
    snprintf(own, sizeof own, "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    return strcmp(stream, own) == 0;
}

int systemd_open(struct error *err) {
    bool needed = getenv("NOTIFY_SOCKET") || getenv("LISTEN_FDS");
    if (!needed && !logs_to_journal())
        return 0;
    void *library = dlopen("libsystemd.so.0", RTLD_NOW | RTLD_LOCAL);
    loaded = library && !symbols_find(library, SYMBOL_NAMES(SYSTEMD_FUNCTIONS), &systemd);
    if (!loaded && needed)
        return error_set(err, -ENOSYS,
                         "systemd is waiting to hear from dcpd, but libsystemd.so.0 did not load; "
                         "install it, or unset NOTIFY_SOCKET and LISTEN_FDS");
    present = loaded && getenv("NOTIFY_SOCKET");
    journal = loaded && logs_to_journal();
    if (present && systemd.sd_watchdog_enabled(false, &watchdog_us) <= 0)
        watchdog_us = 0;
    return 0;
}

bool systemd_present(void) {
    return present;
}

int systemd_notify(int descriptor, const char *format, ...) {
    if (!present)
        return 0;
    char state[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(state, sizeof state, format, arguments);
    va_end(arguments);
    int r = systemd.sd_pid_notify_with_fds(0, false, state, &descriptor, descriptor >= 0);
    return MIN(r, 0);
}

uint64_t systemd_watchdog_ms(void) {
    return divide_up(watchdog_us, 3000);
}

void systemd_take_passed(vec_passed *passed) {
    char **names = NULL;
    int count = loaded ? systemd.sd_listen_fds_with_names(true, &names) : 0;
    for (int i = 0; i < count; i++)
        if (!vec_push(passed, (struct passed){names[i], SD_LISTEN_FDS_START + i}))
            free(names[i]);
    free(names);
}

void systemd_free_passed(vec_passed *passed) {
    for (size_t i = 0; i < passed->count; i++) {
        if (passed->at[i].descriptor >= 0)
            close(passed->at[i].descriptor);
        free(passed->at[i].name);
    }
    vec_free(passed);
}

bool systemd_journal(const struct iovec *fields, int count) {
    return journal && systemd.sd_journal_sendv(fields, count) == 0;
}
