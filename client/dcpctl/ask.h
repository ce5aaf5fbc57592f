/* Putting a question to a daemon that is running. */
#pragma once

#include "client/lib/dial.h"

struct found_daemon {
    struct line line;
    Pb__FromDaemon *answer; /* with its status */
};

typedef VEC(struct found_daemon) vec_daemons;

/* The daemon at `address`, or else at DCPD_ADDRESS. With neither, all of this user's on this node,
 * of which the first is the one that a trainer would take. Fails if there is none. */
int daemons_find(const char *address, vec_daemons *daemons, struct error *err);
void daemons_free(vec_daemons *daemons);

/* The one that has the job of this name, or with NULL any job. Fails if several do. */
int daemons_choose(const vec_daemons *daemons, const char *job, struct line **out,
                   struct error *err);

/* On success the caller frees `answer`: a saved Outcome for a save or flush, or else a Status. */
int ask_on(struct line *line, const Pb__ToDaemon *message, Pb__FromDaemon **answer,
           struct error *err);
