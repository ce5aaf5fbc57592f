/* The work of one round on this node: its calls, its folder and its streams.
 *
 * Two things drive a round. The member's actions (member_host.c) start work. When work makes
 * progress it calls round_wake(), and the round is polled before the loop next waits. Polling
 * starts what has become possible, and gives the member the events that are due. No callback polls
 * a round itself, so polling is never re-entered. */
#pragma once

#include "daemon/job/job.h"
#include "daemon/job/verification.h"
#include "daemon/snapshot/maintenance.h"
#include "daemon/transfer/pipeline.h"

/* Who copies a call's GPU shards. */
enum gpu_choice {
    GPU_UNASKED,
    GPU_ASKED,   /* the CUDA worker has been offered them */
    GPU_DECIDED, /* the rank has been told the worker's answer */
};

/* How far a lazy save's rank is. */
enum lazy_phase {
    LAZY_COPYING,
    LAZY_CHECKING, /* it has been told that its bytes are copied, and checks them for changes */
    LAZY_CONFIRMED,
};

/* One rank's call. */
struct call {
    struct round *round;
    struct trainer *trainer; /* NULL once it has been answered or has gone */
    uint32_t rank;
    uint64_t called_us;
    Pb__ToDaemon *message;
    const Pb__Call *body; /* of the message */
    struct shared_layout *layout;
    struct blobs values; /* a view of the values in a save's message */

    struct stream *stream; /* NULL if it has nothing to copy */
    struct span pieces;
    bool copy_started;
    struct copy_session host, gpu; /* with the rank, and with the CUDA worker */
    enum gpu_choice gpu_choice;
    int gpu_socket;            /* or -1 */
    struct error *gpu_refusal; /* why the CUDA worker has not taken the GPU shards */
    enum lazy_phase lazy_phase;

    /* For a load. */
    struct rank_checks stream_checks;
    struct rank_checks *checks; /* those of the running host session */
    bool copying_directly;      /* out of snapshot buffers, which comes before its stream */
    size_t direct_copies_started;
};

/* The bytes that pass through one staging buffer, between storage and the calls that use it. A save
 * has a stream for each rank. A load has one in all, or one for each rank. */
struct stream {
    struct stream_files files;
    struct pipeline pipeline;
    struct allocation *allocation;
};

struct streams {
    struct stream *at; /* NULL until the round has been planned on this node */
    size_t count;
    struct staging_request memory;
    bool kept;      /* the staging buffers are to stay as a snapshot */
    bool skipped;   /* nothing is copied: it is a dry run, or a snapshot that found no memory */
    bool may_relay; /* nothing is read until the coordinator has chosen the relays */
};

/* When the round got that far, in microseconds; or 0. */
struct round_times {
    uint64_t called, planned, staged, written, ended;
};

struct round {
    struct member_round core;
    struct job *job;
    const struct round_ops *ops; /* NULL until a call has been accepted */
    VEC(struct call *) calls;    /* ordered by rank */
    struct folder_access folder;
    struct streams streams;
    struct round_times times;

    bool working;         /* a worker thread has a task of the round's, other than its streams' */
    const char *awaiting; /* the work of other rounds or jobs that it waits for, or NULL */

    /* Its work on the root, if its call concerns that. */
    struct root_task root_task;
    struct work reader_scan; /* a reader's scan, in the place of a task */
    bool root_prepared;      /* the task before joining has been started */

    /* What only one kind of round has. */
    union {
        struct save *save;
        struct load *load;
        struct resume *resume;
    };

    bool woken;
    TAILQ_ENTRY(round) in_woken;
};

/* What a successful outcome points to. */
struct outcome_parts {
    Pb__Blobs values;
    Pb__Phases phases;
    Pb__SaveResult save;
    Pb__LoadResult load;
};

/* How the kinds of round differ. They are listed in the order in which they are called. Those that
 * return false have run out of memory. */
struct round_ops {
    const char *name;
    enum round_kind kind;
    /* Makes the round's `save`, `load` or `resume`, at its first call. */
    bool (*open)(struct round *round);
    /* Joins the round with root_access_join(), or fails it. */
    void (*join)(struct round *round);
    /* Leads, now or later, to streams_allocate(), or fails the round. */
    void (*start)(struct round *round, const Pb__Plan *plan);

    /* `advance`, `is_ready` and `is_finished` are polled from then on, until the round has finished
     * or failed. */
    void (*advance)(struct round *round); /* may be NULL */
    bool (*is_ready)(const struct round *round);
    bool (*is_finished)(const struct round *round);

    bool (*report_ready)(struct round *round);
    void (*all_ready)(struct round *round, const Pb__AllReady *all_ready); /* may be NULL */
    bool (*report_finished)(struct round *round);
    /* Takes a commit_begun, a RelayId or a RoundSuccess. May be NULL. */
    void (*receive)(struct round *round, const Pb__Order *order);
    /* For a failed round, whose streams have stopped if `streams_stopped` is set. Polled until it
     * returns true, which means that its own work has stopped. May be NULL. */
    bool (*stop)(struct round *round, bool streams_stopped);
    Pb__Outcome (*outcome)(struct round *round, size_t call, struct outcome_parts *parts);
    void (*release)(struct round *round);
};

extern const struct round_ops save_ops, load_ops, resume_ops;

static inline struct round *round_of(const struct member_round *core) {
    return CONTAINER_OF(core, struct round, core);
}

#define ROUNDS_FOREACH(each, job) TAILQ_FOREACH(each, &(job)->member.rounds, link)

static inline bool round_has_failed(const struct round *round) {
    return round->core.state.failed;
}

/* The round has all its calls. */
static inline bool round_has_rank_0(const struct round *round) {
    return round->calls.at[0]->rank == 0;
}

static inline bool call_has_only_host_shards(const struct call *call) {
    return !call->body->n_transport_bytes && !call->body->gpu;
}

static inline bool call_is_lazy(const struct call *call) {
    return call->body->kind_case == PB__CALL__KIND_SAVE && call->body->save->lazy;
}

/* Has the round polled before the loop next waits. */
void round_wake(struct round *round);

/* Wakes the round, and restarts the time to its deadline. */
void round_note_progress(struct round *round);

/* Wakes the rounds that wait for a snapshot cache or for other rounds. */
void rounds_wake_awaiting(struct jobs *jobs);

/* As member_round_fail(). round_fail_for_rank() names the rank in the message. */
void round_fail(struct round *round, const struct error *cause);
void round_fail_for_memory(struct round *round);
void round_fail_for_rank(struct round *round, uint32_t rank, const struct error *cause);

/* The `report_finished` of a round that writes nothing. */
bool round_report_no_files(struct round *round);

static inline void round_send(const struct round *round, const Pb__Report *report) {
    member_send(round->core.member, report);
}
