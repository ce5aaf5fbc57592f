/* A vault's server for the other nodes of its job, with a thread for each connection. */
#pragma once

#include "daemon/snapshot/vault.h"

/* With a port of 0, takes a free one of --replica-ports. Does nothing if it is open on that host.
 */
int depot_open(struct vault *vault, const char *host, uint16_t port, struct error *err);

/* 0 and "" if it is not open. */
uint16_t depot_port(const struct vault *vault);
const char *depot_host(const struct vault *vault);

/* From here only the key of this roster is admitted. */
void depot_set_roster(struct vault *vault, const Pb__Roster *roster);

void depot_tick(struct vault *vault);
void depot_close(struct vault *vault);

/* An ask, and what comes of it. */
struct errand {
    struct vault *vault;
    const Pb__Ask *ask;
    Pb__Answer *answer;  /* NULL if memory runs out */
    struct piece *piece; /* for a READ that has not failed */
};

/* For worker threads, which wait while the loop sees to it. The second frees what the first gave.
 */
void errand_run(struct errand *errand);
void errand_end(struct errand *errand);
