/* This node's part in one round. Whatever happens to a part is noted in it, and part_advance() then
 * does what has become possible. */
#pragma once

#include "common/export/export.h"
#include "daemon/io/pump.h"
#include "daemon/member/delegation.h"
#include "daemon/member/job.h"
#include "daemon/member/publication.h"
#include "daemon/snapshot/maintenance.h"

/* One rank's call. */
struct call {
    struct part *part;
    struct trainer *trainer; /* NULL once it has been answered or has gone */
    uint32_t rank;
    uint64_t called_us;
    Pb__ToDaemon *message;
    struct shared_layout *layout;
    struct blobs values; /* a view of the message's */

    struct stream *stream; /* NULL if it has nothing to copy */
    struct span pieces;
    struct delegation delegation;
    struct port host, gpu;
    int gpu_socket;            /* or -1 */
    struct error *gpu_refusal; /* why the CUDA worker could not take the GPU shards */
    bool gpu_asked, copy_started;
    bool gpu_decided;            /* the rank has been told who copies its GPU shards */
    bool told_copied, confirmed; /* of a lazy save */
    bool borrowing;              /* it has loans to copy, before its stream */
    size_t direct_copies;        /* that have been started */
};

/* A staging buffer between storage and the calls that use it: one a rank in a save, and in a load
 * one in all or one a rank. */
struct stream {
    struct stream_files files;
    struct pump pump;
    struct lease *lease;
};

/* When it got that far, in microseconds; or 0. */
struct part_times {
    uint64_t called, planned, staged, written, ended;
};

struct part {
    struct job *job;
    uint64_t sequence;
    const struct part_kind *kind;
    VEC(struct call *) calls; /* ordered by rank */
    struct turn turn;
    unsigned created_levels;
    struct part_times times;
    uint64_t progress_ms;

    /* What has been reported, and what has been ordered. */
    bool gathered, joined, ready, finished, stopped;
    bool planned, all_ready, aborted, ended;
    bool failed;
    struct error error;
    int64_t culprit; /* the rank of this node that caused it, or -1 */
    struct buffer missed_path;
    bool retired; /* answered and emptied; a failed one stays for the ranks that have yet to call */

    struct checkpoint_id id;
    struct stream *streams;
    size_t stream_count;
    struct staging_request memory;
    bool advancing, again;

    struct node_plan *plan; /* of a save */
    vec_u64 digests;        /* as in the JOINED report */
    struct publication publication;
    struct export *export; /* to follow it, until the coordinator takes that */
    uint64_t total_bytes;  /* that all ranks have saved */
    struct load *load;
    struct buffer names; /* for the outcome */
    bool working;
    bool may_relay; /* so it reads nothing until it knows */

    const Pb__RootCall *root; /* its first call's, if that concerns the root */
    const char *awaiting;     /* what keeps it from joining, or from writing */
    struct root_task task;
    struct work scanning;             /* in the place of a task, for a reader */
    bool root_prepared, root_adopted; /* its task before joining, or after, has been started */
    Pb__Offers *offers;
    bool holds;   /* its staging buffers are to stay as a snapshot */
    bool skipped; /* a snapshot that is not taken */
    TAILQ_ENTRY(part) link;
};

/* What an outcome points to. */
struct outcome_parts {
    Pb__Blobs values;
    Pb__Phases phases;
    Pb__SaveResult save;
    Pb__LoadResult load;
};

/* How the kinds of round differ. */
struct part_kind {
    const char *name;
    /* Before the JOINED report is sent. What it borrows goes into `scratch`. */
    int (*join)(struct part *part, Pb__Report *report, struct buffer *scratch, struct error *err);
    /* Leads, now or later, to streams_start() or part_fail(). */
    void (*start)(struct part *part, const Pb__Order *order);
    /* Reports READY and FINISHED when they are due. */
    void (*report)(struct part *part);
    /* Takes what an order that carries no failure says for the outcome. */
    void (*hear)(struct part *part, const Pb__Order *order);
    /* Adds to a successful call's outcome. What it borrows goes into `scratch`. */
    void (*outcome)(const struct part *part, size_t call, Pb__Outcome *outcome,
                    struct outcome_parts *scratch);
    void (*release)(struct part *part);
};

extern const struct part_kind part_save, part_load, part_resume;

static inline bool call_is_lazy(const struct call *call) {
    return call->message->call->kind_case == PB__CALL__KIND_SAVE && call->message->call->save->lazy;
}

/* Of a part that has its calls. */
static inline bool part_has_rank_0(const struct part *part) {
    return part->calls.at[0]->rank == 0;
}

/* Ends whatever it waits for from other nodes. */
void load_interrupt(struct load *load);

/* NULL if memory runs out. */
struct part *part_new(struct job *job, uint64_t sequence);
void part_free(struct part *part);

/* As job_call(). */
void part_add_call(struct part *part, struct trainer *trainer, Pb__ToDaemon *message,
                   int descriptor, struct shared_layout *layout, const struct error *refusal);
/* As job_attach(). `part` may be NULL. */
void part_attach(struct part *part, const struct trainer *trainer, struct attachments attachments);
void part_cancel_call(struct part *part, const struct trainer *trainer, uint64_t request,
                      const struct error *cause);
/* False if the call is not one of this part's. */
bool part_confirm_call(struct part *part, const struct trainer *trainer, uint64_t request);
void part_drop_trainer(struct part *part, const struct trainer *trainer, const struct error *cause);
void part_obey(struct part *part, const Pb__Order *order);
void part_advance(struct part *part);

/* Enforces deadlines, and frees a retired part that no rank will ask about. */
void part_tick(struct part *part, uint64_t now);

/* Tells the coordinator, whose abort will stop the round. Only the first failure counts. */
void part_fail(struct part *part, const struct error *cause);
void part_fail_for_memory(struct part *part);
void part_fail_for_rank(struct part *part, uint32_t rank, const struct error *cause);

/* `report` has its kind and contents. */
void part_report(struct part *part, Pb__Report *report);
