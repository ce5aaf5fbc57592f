/* What the parts of the daemon share. Everything here belongs to the loop's thread. */
#pragma once

#include <uv.h>

#include "daemon/config/options.h"
#include "daemon/io/folders.h"
#include "daemon/io/images.h"
#include "daemon/metrics/tally.h"

struct daemon {
    struct options options;
    uint64_t id; /* new at each start */
    char node[256];
    unsigned cpus, io_threads;
    struct sockaddr_un address; /* its first Unix socket */
    uv_loop_t loop;
    struct workers *workers;
    struct staging_pool staging_pool;
    struct folders folders;
    struct gpu_link *gpu;
    struct peers *peers;
    struct gateway *gateway;
    struct endpoint *endpoint;

    TAILQ_HEAD(, listener) listeners;
    TAILQ_HEAD(, session) sessions;
    TAILQ_HEAD(, query) queries;
    TAILQ_HEAD(, job) jobs;
    TAILQ_HEAD(, vault) vaults;

    bool stopping;  /* it finishes what is in flight and takes nothing new */
    bool unwritten; /* and meanwhile a staged save has failed, or a snapshot has been lost */
    struct tally tally;
    uint64_t progress_ms; /* when any job last moved a byte, which no job's deadline depends on */
};

/* Its options are set, and the rest is zeroed. Opens no socket. */
int daemon_init(struct daemon *daemon, struct error *err);

/* Enforces deadlines. Due every HEARTBEAT_MS, unless it is at rest. */
void daemon_tick(struct daemon *daemon);
bool daemon_at_rest(const struct daemon *daemon);

/* Whether anything would be lost if it ended now. */
bool daemon_in_flight(const struct daemon *daemon);

void daemon_stop(struct daemon *daemon);

/* It is stopping, and nothing is in flight. Returns true once it has closed all that it has on the
 * loop; until then, call again after the loop has run. */
bool daemon_wind_down(struct daemon *daemon);

/* The loop has ended. */
void daemon_free(struct daemon *daemon);
