/* Mocks of the network, the clock and process creation for a daemon that is being fuzzed. With them
 * it reaches no network and starts no process. */
#pragma once

#include "common/base/util.h"

extern _Atomic uint64_t time_skipped_ms;

/* Makes a member's call to the daemon's newest server, if it has one. */
void mock_incoming_call(const char *method, struct span request);

/* Answers the daemon's own calls as a coordinator would, with these bytes of its stream. */
void mock_coordinator_reply(struct span bytes);
