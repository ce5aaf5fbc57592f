/* Starting an embedded daemon. */
#pragma once

#include <stdint.h>

#include "common/base/error.h"

/* Takes the lock that lets only one rank start a daemon. Returns a descriptor for
 * embedded_unlock(). */
int embedded_lock(const char *socket_path, uint64_t timeout_ms, struct error *err);
void embedded_unlock(int lock);

/* Returns once the daemon listens. If the daemon fails, the error has what it printed. */
int embedded_start(const char *socket_path, uint64_t timeout_ms, struct error *err);

/* Returns the path of the daemon that was installed with this library, or else the name to find on
 * PATH. `found` has room for PATH_MAX bytes. */
const char *embedded_program(char *found);
