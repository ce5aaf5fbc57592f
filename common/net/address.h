/* Where a daemon listens, and who may be at the other end. */
#pragma once

#include <sys/types.h>
#include <sys/un.h>

#include "common/base/text.h"

/* Reads "unix:PATH", or a bare path. */
int address_parse(const char *text, struct sockaddr_un *address, struct error *err);

struct host_port {
    char host[256]; /* without brackets */
    char port[8];   /* may be empty */
};

/* Reads "HOST", "HOST:PORT" or "[HOST]:PORT". */
int host_port_parse(const char *text, struct host_port *out, struct error *err);
struct shown show_host_port(const char *host, const char *port);

/* Judges by the spelling alone, since a name could resolve differently on another node. */
bool host_is_loopback(const char *host);

enum daemon_kind {
    DAEMON_SERVICE,
    DAEMON_EMBEDDED, /* of this process's job */
    DAEMON_TETHERED, /* to this process, a `dcpctl run` */
};

/* The address of this user's daemon: a socket in $DCPD_RUNTIME_DIR, or else /tmp/dcpd-UID.
 * Creates that folder, and refuses one that another user controls. */
int address_default(enum daemon_kind kind, struct sockaddr_un *address, struct error *err);

/* The socket that systemd holds for this user in /run/dcpd. False if there is none, or if
 * DCPD_RUNTIME_DIR is set. */
bool address_of_unit(struct sockaddr_un *address);

/* Fails unless the process at the other end runs as this user, or with `or_root` as root: systemd
 * listens for a daemon that it has yet to start. `pid` may be NULL. */
int address_check_peer(int socket, bool or_root, pid_t *pid, struct error *err);
