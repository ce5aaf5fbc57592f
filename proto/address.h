/* Where a daemon listens, and who may be at the other end. */
#pragma once

#include <sys/types.h>
#include <sys/un.h>

#include "common/base/error.h"

/* Reads "unix:PATH", or a bare path. */
int address_parse(const char *text, struct sockaddr_un *address, struct error *err);

enum daemon_kind {
    DAEMON_SERVICE,
    DAEMON_EMBEDDED,
};

/* The address of this user's daemon: a socket in $DCPD_RUNTIME_DIR, or else /tmp/dcpd-UID.
 * Creates that folder, and refuses one that another user controls. */
int address_default(enum daemon_kind kind, struct sockaddr_un *address, struct error *err);

/* Fails unless the process at the other end runs as this user. `pid` may be NULL. */
int address_check_peer(int socket, pid_t *pid, struct error *err);
