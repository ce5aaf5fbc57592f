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
    uint64_t silence_ms; /* after this much silence, a holder is taken for dead */
    uint64_t timeout_ms; /* how long to wait for a holder that is closing */
    /* 0, or a daemon with which the caller has already lost contact. A short silence of that daemon
     * is enough. */
    uint64_t lost_daemon;
    bool closing; /* the caller only finishes a job's work, so others should wait for it */
    const atomic_bool *cancelled;
};

/* The caller has set the lease's root and holder. Returns -EBUSY if another job is running on the
 * root. */
int lease_acquire(struct root_lease *lease, const struct lease_request *request, struct error *err);

/* Returns -ENOLCK if the lease has been lost. */
int lease_check(const struct root_lease *lease, struct error *err);

/* Call this every LEASE_HEARTBEAT_MS. Returns -ENOLCK if the lease has been lost. */
int lease_send_heartbeat(const struct root_lease *lease);

/* Records that the job has ended. From now on a successor waits for the release, and is not
 * refused. */
int lease_mark_closing(const struct root_lease *lease);

/* If the release fails, the lease expires once its heartbeats have stopped for long enough. */
void lease_release(const struct root_lease *lease);

/* For a reader: waits while the holder is closing, since it may be writing a newer step. Changes
 * nothing. */
int lease_await_closing(struct store *root, const struct lease_request *request, struct error *err);
