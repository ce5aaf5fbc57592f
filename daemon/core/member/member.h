/* One daemon's membership in one attempt of a job: its ranks, its rounds, and what it has been
 * told by the coordinator. It has no socket, file or clock. Calls, orders and the progress of work
 * go in, and reports and actions come out through its host. round_state.h has a round's phases. */
#pragma once

#include "common/base/text.h"
#include "common/format/checkpoint_index.h"
#include "daemon/core/inventory.h"
#include "daemon/core/member/node_plan.h"
#include "daemon/core/member/round_state.h"
#include "daemon/core/messages.h"
#include "proto/client.pb-c.h"

enum round_kind {
    KIND_UNKNOWN, /* no call has been accepted */
    KIND_SAVE,    /* to storage or to memory */
    KIND_LOAD,
    KIND_RESUME, /* the round before a resume's load, or the one after it */
};

/* The host embeds it in a struct of its own. */
struct member_round {
    struct member *member;
    uint64_t sequence;
    struct member_state state;
    vec_u32 callers;
    struct checkpoint_id id; /* from the plan */

    /* The host sets these when it accepts the first call. It owns the path and the root call, which
     * must last until DO_RELEASE. */
    enum round_kind kind;
    struct span path;
    const Pb__RootCall *root; /* NULL unless the call concerns the root */
    int64_t step; /* the root call's, or the one that the folder is named after, or -1 */

    /* If it has failed. */
    struct error error;
    int64_t culprit;           /* the rank of this node that caused the failure, or -1 */
    struct buffer missed_path; /* as in RoundFailure */

    TAILQ_ENTRY(member_round) link;
};

/* What a round waits for, if only this node can tell that it is stuck. */
struct round_wait {
    struct shown what;    /* empty if the coordinator or another node keeps the deadline */
    uint64_t progress_ms; /* when the thing that it waits for last made progress, or 0 */
};

/* Of the member's functions, these may call only those that fail a round or send a report. */
struct member_host {
    uint64_t (*now_ms)(void);
    void (*send)(struct member *member, const Pb__Report *report);

    /* Returns a zeroed round, or NULL if memory runs out. */
    struct member_round *(*new_round)(struct member *member);
    void (*free_round)(struct member_round *round);

    /* Carries out an action. `order` is the order that has led to it, if one has. The member itself
     * sends the reports of failures, late ranks and stopping, and does not pass those actions on.
     */
    void (*perform)(struct member_round *round, enum member_action action, const Pb__Order *order);
    struct round_wait (*waiting_for)(const struct member_round *round);

    /* Takes an order that changes no phase: HoldSteps and Target, for which `round` is NULL, and a
     * round's commit_begun and RelayId. */
    void (*notify)(struct member *member, struct member_round *round, const Pb__Order *order);
};

struct job_settings {
    char *name;
    struct buffer attempt;
    bool attempt_repeats; /* as in dcp_options */
    uint32_t world_size;
    uint64_t timeout_ms, silence_ms;
};

struct member_rank {
    uint32_t rank;
    bool connected;
    uint64_t next_sequence;
};

struct member {
    const struct member_host *host;
    struct job_settings job;

    VEC(struct member_rank) ranks; /* all that have ever connected here */
    size_t connected_ranks;
    bool all_connected; /* on every node, so no more ranks will come here */

    /* Once a rank or a daemon is lost, no round from this sequence on can start. */
    uint64_t broken_from;
    struct error broken;
    bool coordinator_lost; /* no order will come any more */
    bool stopping;         /* this daemon is shutting down */

    /* When a daemon goes away, the job is interrupted: its ranks are disconnected, and rejoin as
     * another job of the same attempt. */
    bool interrupted, rejoined;
    struct error interruption; /* the one that the ranks have rejoined after */
    uint64_t first_sequence;   /* earlier rounds were lost to that interruption */
    uint64_t rejoining_since_ms;

    TAILQ_HEAD(, member_round) rounds;
    unsigned round_count;
    struct node_layout *layout; /* the last one that the coordinator was sent */
    struct node_plan *plan;     /* the last one that the coordinator answered with */
    uint64_t plan_count;

    struct cache_policy *cache; /* of the snapshot cache that the job has claimed, or NULL */
    struct buffer warnings;     /* for the next save's outcome, each with a NUL */
    unsigned warned;            /* the kinds of warning that have been given */
};

/* ---- The job ---- */

/* Takes the settings' name and attempt. `interruption` is NULL unless the ranks are rejoining. */
void member_init(struct member *member, const struct member_host *host, struct job_settings job,
                 const struct error *interruption);
void member_free(struct member *member);

/* Returns NULL if the rank has never connected here. */
struct member_rank *member_find_rank(const struct member *member, uint32_t rank);

/* Returns false if memory runs out. */
bool member_add_rank(struct member *member, uint32_t rank, uint64_t first_sequence);

/* The rank has disconnected. The host first fails the rounds that still needed it. */
void member_remove_rank(struct member *member, uint32_t rank, const struct error *cause);

void member_receive(struct member *member, const Pb__Order *order);

/* Ends the job after the rounds that all of this node's ranks have called, so that they rejoin. */
void member_interrupt(struct member *member, const struct error *cause);

/* The daemon is shutting down. */
void member_stop(struct member *member);

/* The coordinator is out of reach for good, which fails every round, open or to come. With
 * `rejoin`, the job counts as interrupted. */
void member_lose_coordinator(struct member *member, bool rejoin, const struct error *cause);

/* Enforces the rounds' deadlines, and frees the rounds that no rank will ask about. Fails if the
 * job's other ranks take too long to rejoin; the host must then give up the coordinator. */
int member_tick(struct member *member, struct error *err);

/* How many rounds are not over. */
unsigned member_open_rounds(const struct member *member);

bool member_is_named(const struct member *member, struct span name, struct span attempt);

static inline bool member_is_broken(const struct member *member) {
    return member->broken_from != UINT64_MAX;
}

static inline bool member_has_lost_rank(const struct member *member) {
    return member->connected_ranks < member->ranks.count;
}

/* Whether ranks that connect with this attempt now belong to the launcher's next start. */
static inline bool member_is_superseded(const struct member *member) {
    return member->job.attempt_repeats &&
           (member_has_lost_rank(member) || member_is_broken(member));
}

/* Sends nothing once the coordinator is lost. */
void member_send(struct member *member, const Pb__Report *report);

/* ---- Its rounds ---- */

/* Finds or opens the round of a rank's call, and sets *sequence to that round's. `path` is empty
 * for a refusal. Returns NULL if memory runs out. Unless the round has its outcome already, the
 * host then accepts or refuses the call, and calls member_round_count_call(). */
struct member_round *member_round_for_call(struct member *member, uint32_t rank, uint64_t *sequence,
                                           struct span path);
void member_round_count_call(struct member_round *round, uint32_t rank);

/* For ON_PREPARED, ON_READY, ON_FINISHED and ON_IDLE. */
void member_round_step(struct member_round *round, enum member_event event);

/* Tells the coordinator, whose abort will stop the round. Only the first failure counts. `culprit`
 * is the rank of this node that has caused it, or -1. */
void member_round_fail(struct member_round *round, int64_t culprit, const struct error *cause);

/* What the host knows about the root when a round joins. */
struct root_facts {
    Pb__RootJoin join;       /* with its options, its snapshot server and its root id */
    const vec_steps *stored; /* for RootCall.FIND; empty except on the node of rank 0 */
};

/* For DO_JOIN: sends the report, with the path and the RootJoin added to `joined`. Returns false if
 * memory runs out. */
bool member_round_join(struct member_round *round, Pb__Joined joined, struct root_facts facts);

/* Sets the fields of a rank's outcome that do not depend on the kind of round. */
void member_round_mark_outcome(const struct member_round *round, Pb__Outcome *outcome);

/* Snapshots are taken one at a time, so that two staging buffers for each rank are enough, and so
 * that they end in order. */
bool member_round_follows_snapshot(const struct member_round *round);

/* Appends the steps that are on their way to storage. Returns false if memory runs out. */
bool member_list_saving_steps(const struct member *member, vec_u64 *steps);

static inline bool member_round_has_action(const struct member_round *round,
                                           Pb__RootCall__Action action) {
    return round->root && round->root->action == action;
}

/* Whether it is a save that writes nothing to storage. */
static inline bool member_round_in_memory(const struct member_round *round) {
    return member_round_has_action(round, PB__ROOT_CALL__ACTION__SNAPSHOT) ||
           member_round_has_action(round, PB__ROOT_CALL__ACTION__DRY_RUN);
}

/* Whether it needs the root's snapshot cache. A reader's round does not. */
static inline bool member_round_claims_root(const struct member_round *round) {
    return round->root && !round->root->reading;
}

static inline bool member_round_has_outcome(const struct member_round *round) {
    return round->state.phase >= MEMBER_ENDING;
}

/* A save has failed here after this node had finished, but a coordinator that is out of reach may
 * still commit it. That would be the better end, so the node's files stay. */
static inline bool member_round_may_yet_commit(const struct member_round *round) {
    return round->state.reached == MEMBER_FINISHED && round->member->coordinator_lost;
}

static inline bool member_round_is_open_save(const struct member_round *round) {
    return round->kind == KIND_SAVE && !member_round_has_outcome(round);
}
