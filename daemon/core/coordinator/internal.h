/* What the coordinator's files share. */
#pragma once

#include "daemon/core/coordinator/coordinator.h"
#include "daemon/core/coordinator/job_plan.h"
#include "daemon/core/coordinator/relay_groups.h"
#include "daemon/core/coordinator/round_state.h"
#include "daemon/core/coordinator/snapshot_policy.h"

/* What the coordinator knows of a member. */
struct member_record {
    char *node;
    void *peer;
    bool lost;
    uint32_t ranks;
    uint32_t position;            /* among the members, when they are ordered by lowest rank */
    struct shared_layout *layout; /* the last one that the member sent */
    uint64_t plan_sent;           /* the serial of the last plan that the member was sent */
    /* The numbers of its requests that the next flush and the running flush answer, or 0. */
    uint64_t flush_requested, flush_served;
};

/* A round's state, and the reports that have been gathered for it. */
struct coordinator_round {
    struct coordinator *coordinator;
    uint64_t sequence;
    struct round_state state;
    char *path;
    bool has_joiner; /* a member has joined */
    bool missed;     /* the round failed because a rank did not call */
    struct error error;

    Pb__Report **joined, **ready, **finished; /* by the members' positions */
    struct checkpoint_id id;

    /* For a save. */
    struct job_plan *plan;
    uint64_t exported; /* bytes, at the last tick */

    /* For a load. */
    struct relay_groups relays;
    struct buffer used; /* a bit for each stored leaf that some rank wants */

    /* For a round that concerns the root. */
    const Pb__RootCall *call;
    Pb__Offers *offers;
    bool kept;              /* every member keeps its staging buffers as a snapshot */
    struct buffer manifest; /* of that snapshot */

    /* The coordinator's own task: planning or committing. */
    struct work work;
    bool working;
    struct destination *destination;
    int work_result;
    struct error work_error;

    TAILQ_ENTRY(coordinator_round) link;
};

/* The choice of a step for a requested save. */
struct step_barrier {
    bool open, stop;
    uint64_t number, generation;
    size_t answers;
    int64_t furthest;
};

struct coordinator {
    const struct coordinator_host *host;
    void *context;
    struct checkpoint_id first_id;
    uint64_t timeout_ms;
    uint32_t world_size, connected_ranks;
    uint32_t *member_of_rank; /* NO_INDEX until the rank has connected */
    VEC(struct member_record) members;

    uint64_t first_sequence, next_sequence;
    TAILQ_HEAD(, coordinator_round) rounds;

    /* Once a rank or a daemon is lost, no round from this sequence on can start. */
    uint64_t broken_from;
    struct error broken;
    bool rejoin; /* a daemon was lost, so the ranks are to connect again */

    struct job_plan *plan; /* the last one built */
    uint64_t plan_serial;
    struct step_barrier barrier;
    struct snapshot_policy policy;
};

/* Whether the round is a writer's, and so changes or relies on the snapshot policy. */
static inline bool uses_snapshot_policy(const struct coordinator_round *round) {
    return round->call && !round->call->reading;
}

/* rounds.c */

/* Takes a report about a round. */
void rounds_receive(struct coordinator *coordinator, uint32_t member, Pb__Report *report);

/* Gives the round's state an event, and carries out the actions. `cause` goes with a failure. This
 * may free the round. */
void coordinator_round_step(struct coordinator_round *round, enum round_event_kind kind,
                            uint32_t member, const struct error *cause);
void coordinator_round_free(struct coordinator_round *round);

/* tasks.c. Each task ends with coordinator_round_step(), at once or when its work is done. */

void task_plan(struct coordinator_round *round);
void task_commit(struct coordinator_round *round);

/* orders.c. Where `member` is NULL, the order goes to all members. */

void send_order(const struct coordinator *coordinator, const struct member_record *member,
                const Pb__Order *order);
void send_broken(const struct coordinator *coordinator, const struct member_record *member);
/* Ends a round that the coordinator has no record of. */
void send_refusal(const struct coordinator *coordinator, const struct member_record *member,
                  uint64_t sequence, const struct error *cause);
void send_plan(const struct coordinator_round *round);
void send_all_ready(struct coordinator_round *round);
void send_relay_id(const struct coordinator_round *round, const struct member_record *from,
                   Pb__RelayId *id);
void send_abort(const struct coordinator_round *round);
void send_failure(const struct coordinator_round *round, const struct member_record *member);
void send_success(struct coordinator_round *round);

/* step_barrier.c */

void step_barrier_open(struct coordinator *coordinator, bool stop);
void step_barrier_count(struct coordinator *coordinator, const Pb__StepsHeld *held);
void step_barrier_fail(struct coordinator *coordinator, const struct error *cause);
