/* The daemon's interface to systemd. Without systemd, these functions do nothing, and libsystemd is
 * not loaded. */
#pragma once

#include <sys/uio.h>

#include "common/base/error.h"
#include "common/base/vec.h"

/* A descriptor that systemd has passed: an activated socket, or one from its store. */
struct passed {
    char *name;
    int descriptor; /* whoever takes it sets this to -1 */
};

typedef VEC(struct passed) vec_passed;

/* Must be called before any thread starts. */
int systemd_open(struct error *err);

/* Whether systemd listens to notifications. */
bool systemd_present(void);

/* As sd_notify(3), with a descriptor unless that is -1. Returns 0 or a negative errno. */
int systemd_notify(int descriptor, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* How often the watchdog is to be told that the loop runs; 0 for never. */
uint64_t systemd_watchdog_ms(void);

/* Fills an empty list, once. */
void systemd_take_passed(vec_passed *passed);

/* Frees the list, and closes the descriptors that nobody has taken. */
void systemd_free_passed(vec_passed *passed);

/* Whether standard error leads to the journal, and the fields have been sent there instead. */
bool systemd_journal(const struct iovec *fields, int count);
