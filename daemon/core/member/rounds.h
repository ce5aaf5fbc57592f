/* What member.c needs of rounds.c. */
#pragma once

#include "daemon/core/member/member.h"

/* Takes an order about a round. */
void member_rounds_receive(struct member *member, const Pb__Order *order);

/* Every rank of the job has connected, so rounds that only waited for that may go on. */
void member_rounds_start(struct member *member);

void member_rounds_tick(struct member *member);
void member_round_free(struct member_round *round);
