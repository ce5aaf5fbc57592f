/* What is recorded of a round: for its ranks, the log, `dcpctl status` and the metrics. */
#pragma once

#include "daemon/job/round.h"
#include "daemon/service/log.h"

/* What a log line about the round is about. `rank` may be -1. */
struct subject round_subject(const struct round *round, int64_t rank);

void statistics_count_staged(const struct round *round);

/* The times and sizes of a save that has succeeded, for the call with this number. */
Pb__Phases statistics_phases(const struct round *round, size_t call);

/* Counts and logs the round's outcome, before the round is released. */
void statistics_count_outcome(const struct round *round);
