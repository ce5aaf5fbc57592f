/* Finds the running daemons, and sends them requests. */
#pragma once

#include "client/lib/daemon_socket.h"

struct found_daemon {
    struct daemon_socket connection;
    Pb__FromDaemon *answer; /* holds the daemon's status */
};

typedef VEC(struct found_daemon) vec_daemons;

/* Connects to the daemon at `address`, or else at DCPD_ADDRESS. With neither, it connects to all of
 * this user's daemons on this node, starting with the one that a trainer would use. Fails if there
 * is none. */
int daemons_find(const char *address, vec_daemons *daemons, struct error *err);
void daemons_free(vec_daemons *daemons);

/* Chooses the daemon that has the job of this name, or any job if `job` is NULL. Fails if several
 * do. */
int daemons_choose(const vec_daemons *daemons, const char *job, struct daemon_socket **out,
                   struct error *err);

/* Sends the message and waits for its answer: an Outcome for a save or a flush, and otherwise a
 * Status. On success the caller frees `answer`. */
int daemon_request(struct daemon_socket *connection, const Pb__ToDaemon *message,
                   Pb__FromDaemon **answer, struct error *err);
