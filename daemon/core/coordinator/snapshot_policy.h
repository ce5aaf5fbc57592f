/* The coordinator's decisions about a root: which snapshots every member keeps, which one is
 * replicated next, and when a flush is made. */
#pragma once

#include "daemon/core/inventory.h"
#include "proto/job.pb-c.h"

struct coordinator;
struct coordinator_round;
struct member_record;

struct snapshot_policy {
    bool open;
    Pb__RootOptions options;
    Pb__ServerList *servers; /* while the members are to be sent it */

    /* The snapshots that are kept. `newest` is complete on every member. `replicated` has each
     * buffer on two members, and `replicating` soon will. */
    struct step_id newest, flushing, replicating, replicated;
    bool inherited;                   /* earlier jobs' snapshots are kept too */
    uint64_t last_save, last_durable; /* the save numbers of their checkpoint ids */

    uint32_t replicas;
    size_t replicas_due;
    bool replication_failed;
    uint64_t retry_ms;

    bool flush_wanted, flush_running, closing, flush_is_last;
    bool warned_of_memory, warned_of_replication;
    struct buffer warnings; /* for rank 0, each with a NUL */
};

/* A message that points into itself. */
struct keep_message {
    Pb__Keep keep;
    struct step_id ids[6];
    Pb__Step steps[6], *kept[4];
};

/* All members have joined a round that concerns the root. */
int snapshot_policy_plan(struct coordinator_round *round, struct error *err);

/* Every member is ready. Fails if one lacks the memory for the replicas that the user has
 * requested. */
int snapshot_policy_check_memory(struct coordinator_round *round, struct error *err);

/* A save of the root has succeeded. Fills the message for its RoundSuccess. */
void snapshot_policy_saved(struct coordinator_round *round, struct keep_message *message);

/* The members' reports about snapshots. */
void snapshot_policy_flush_wanted(struct coordinator *coordinator, struct member_record *member,
                                  const Pb__FlushWanted *wanted);
void snapshot_policy_flush_ended(struct coordinator *coordinator, const Pb__FlushEnded *ended);
void snapshot_policy_replicated(struct coordinator *coordinator, const struct member_record *member,
                                const Pb__Replicated *report);

/* Starts the flush or the replication that has become due. */
void snapshot_policy_advance(struct coordinator *coordinator);

void snapshot_policy_reset(struct snapshot_policy *policy);
