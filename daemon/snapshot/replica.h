/* Fetching replicas: each member takes the staging buffers of the members before it, in a ring. */
#pragma once

#include "daemon/snapshot/vault.h"

/* From `count` members. Tells the coordinator how it went. */
void replicas_fetch(struct vault *vault, struct step_id step, uint32_t count);

/* The coordinator hears of them no more. */
void replicas_cancel(struct vault *vault);
