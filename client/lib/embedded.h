/* Starting an embedded daemon. */
#pragma once

#include <stdint.h>

#include "common/base/error.h"

/* Lets one of the ranks that race to start a daemon go first. Returns a descriptor. */
int embedded_lock(const char *socket_path, uint64_t timeout_ms, struct error *err);
void embedded_unlock(int lock);

/* Returns once the daemon listens, or with what it printed when it failed. */
int embedded_start(const char *socket_path, uint64_t timeout_ms, struct error *err);

/* The daemon that was installed with this library, or else the one on PATH. `found` has room for
 * PATH_MAX bytes. */
const char *embedded_program(char *found);
