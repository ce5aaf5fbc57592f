/* The copy that this process makes for a request. The client's mutex is held in all of these. */
#pragma once

#include "client/lib/client.h"

int transfer_start(dcp_request *request, const Pb__Transfer *message, struct mapping *mapping,
                   struct error *err);

/* These accept NULL. */
void transfer_allow(struct transfer *transfer, uint64_t limit);
bool transfer_uses(const struct transfer *transfer, uint64_t staging);

/* Afterwards neither the shards nor the staging buffer are touched. */
void transfer_stop(dcp_request *request);
