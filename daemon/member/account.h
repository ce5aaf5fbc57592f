/* What is told of a round: to its ranks, to the log and to the daemon's tally. */
#pragma once

#include "daemon/member/part.h"
#include "daemon/service/log.h"

/* `rank` may be -1. */
struct subject account_subject(const struct part *part, int64_t rank);

void account_staged(const struct part *part);

/* For a call of a save that has succeeded. */
Pb__Phases account_phases(const struct part *part, size_t call);

/* Before the part is emptied. */
void account_close(const struct part *part);
