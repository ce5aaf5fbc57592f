/* Putting a question to a daemon that is running. */
#pragma once

#include "client/lib/dial.h"

/* As a trainer would; and failing that, to the one daemon of a `dcpctl run` or of another release.
 * `address` may be NULL. After a success the line needs closing. */
int ask_dial(struct line *line, const char *address, struct error *err);

/* On success the caller frees `answer`: a saved Outcome for a save or flush, or else a Status. */
int ask_on(struct line *line, const Pb__ToDaemon *message, Pb__FromDaemon **answer,
           struct error *err);

/* Both, on a line of its own. */
int ask_daemon(const char *address, const Pb__ToDaemon *message, Pb__FromDaemon **answer,
               struct error *err);
