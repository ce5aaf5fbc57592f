/* The lease of a root, which makes one job its only writer. It needs no lock and no shared clock.
 *
 * Each holder creates the next generation exclusively, and touches it as a heartbeat. A successor
 * takes over when the holder has released the lease, is known to be dead, or has been silent. A
 * holder that was wrongly taken for dead does no harm: see commit.h and cleanup.h.
 *
 * The whole state is in the names of empty objects, so that one listing reads it and a full disk
 * does not stop it. Every function here blocks. */
#pragma once

#include "common/store/store.h"

enum {
    LEASE_HEARTBEAT_MS = 500
};

struct lease_holder {
    uint64_t pid_space; /* as machine_pid_space() */
    uint32_t pid;
    uint64_t daemon;
};

struct root_lease {
    struct store *root; /* borrowed */
    struct lease_holder holder;
    uint64_t generation; /* 0 unless it has been acquired */
};

struct lease_request {
    uint64_t silence_ms; /* after which a holder is taken for dead */
    uint64_t timeout_ms; /* for a holder that is closing */
    /* 0, or a daemon that the caller has already lost. Its silence need not be long. */
    uint64_t lost_daemon;
    bool closing; /* the caller only finishes a job's work, so others should wait for it */
    const atomic_bool *cancelled;
};

/* The root and the holder are set. Gives -EBUSY if another job is running on the root. */
int lease_acquire(struct root_lease *lease, const struct lease_request *request, struct error *err);

/* Gives -ENOLCK if the lease has been lost. */
int lease_check(const struct root_lease *lease, struct error *err);

/* Due every LEASE_HEARTBEAT_MS. Gives -ENOLCK if the lease has been lost. */
int lease_send_heartbeat(const struct root_lease *lease);

/* The job has ended. From now on a successor waits for the release, and is not refused. */
int lease_mark_closing(const struct root_lease *lease);

/* If this fails, the lease lapses by its silence. */
void lease_release(const struct root_lease *lease);

/* For a reader: waits while a holder is closing, since that may be writing a newer step. Changes
 * nothing. */
int lease_await_closing(struct store *root, const struct lease_request *request, struct error *err);
