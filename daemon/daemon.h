/* What the parts of the daemon share. Everything here belongs to the loop's thread. */
#pragma once

#include <uv.h>

#include "daemon/io/folders.h"
#include "daemon/io/images.h"
#include "daemon/options.h"

struct daemon {
    struct options options;
    uint64_t id; /* new at each start */
    char node[256];
    unsigned cpus;
    uv_loop_t loop;
    struct workers *workers;
    struct images images;
    struct folders folders;
    struct gpu_link *gpu;
    struct peers *peers;
    struct gateway *gateway;

    TAILQ_HEAD(, listener) listeners;
    TAILQ_HEAD(, session) sessions;
    TAILQ_HEAD(, query) queries;
    TAILQ_HEAD(, job) jobs;
    TAILQ_HEAD(, vault) vaults;

    bool stopping; /* it finishes what is in flight and takes nothing new */
    uint64_t bytes_written, bytes_read, bytes_relayed;
    uint64_t progress_ms; /* when any job last moved a byte */
};
