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
    struct images images;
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
    uint64_t progress_ms; /* when any job last moved a byte */
};
