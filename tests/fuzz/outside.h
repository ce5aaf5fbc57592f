/* The world outside a daemon that is being fuzzed. It reaches no network and starts no process. */
#pragma once

#include "common/base/util.h"

extern _Atomic uint64_t time_skipped_ms;

/* A member's call to the daemon's newest server, if it has one. */
void outside_call(const char *method, struct span request);

/* Answers the daemon's own calls as a coordinator would, with these bytes of its stream. */
void outside_reply(struct span bytes);
