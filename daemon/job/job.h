/* The jobs that have ranks on this node. A job's member (daemon/core/member) makes its decisions,
 * and the modules of this folder carry them out. */
#pragma once

#include "common/cuda/transport.h"
#include "common/export/export.h"
#include "daemon/gpu/worker_process.h"
#include "daemon/rpc/link.h"
#include "daemon/snapshot/cache.h"
#include "daemon/transfer/folders.h"

/* Who moves a rank's bytes. */
enum copier_kind {
    COPIED_ON_HOST,
    COPIED_BY_GPU_WORKER,
    COPIED_FROM_GPU_BY_TRAINER,
};

/* A connected process. Its client connection owns it. */
struct trainer {
    struct copy_process process;
    pid_t pid;
    unsigned open_requests;

    struct job *job; /* NULL unless it is a rank of one */
    uint32_t rank;
    struct step_page *step_page; /* while it counts steps */
    uint64_t generation;         /* how many step pages it has had */
    struct root *root;           /* that it has open */
    struct error root_error;     /* or why it could not open one */
    bool needs_no_gpu_worker;    /* it copied its GPU shards itself at its last save */
    uint64_t preallocated_size;  /* of the staging buffers preallocated for it */
    enum copier_kind preallocated_for;
    TAILQ_ENTRY(trainer) link;
};

/* What `dcpctl status` shows of a job. */
struct job_counters {
    uint64_t saves, loads, failures, waits;
    uint64_t transport_bytes[TRANSPORTS];
    struct buffer transport, transport_reason; /* of its last call with GPU shards */
    char *last_durable;
    struct error last_error;
};

/* One attempt of a job. */
struct job {
    struct member member;
    struct job_link link; /* to its coordinator */
    struct jobs *jobs;
    struct node *node;

    TAILQ_HEAD(, trainer) trainers;
    uint64_t linger_until_ms; /* for ranks that are still starting, once another has left */
    uint64_t progress_ms;     /* when any of its rounds last moved a byte */
    bool holding_steps;       /* of its ranks, while the coordinator chooses a step to save */

    VEC(struct remembered_file) frozen_files;
    vec_u64 probed_devices; /* the file systems that have passed the store probe */
    struct job_counters counters;
    TAILQ_ENTRY(job) in_jobs;
};

struct jobs {
    /* Set before jobs_init(). */
    struct node *node;
    struct staging_pool *staging_pool;
    struct folders *folders;
    struct gpu_process *gpu;
    struct peers *peers;
    struct caches *caches;

    TAILQ_HEAD(, job) all;
    TAILQ_HEAD(, round) woken; /* the rounds that are to be polled before the loop next waits */
    uv_prepare_t before_waiting;
};

void jobs_init(struct jobs *jobs);

/* No job is left. */
void jobs_close(struct jobs *jobs);

static inline struct job *job_of(const struct member *member) {
    return CONTAINER_OF(member, struct job, member);
}

/* The snapshot cache that the job has claimed, or NULL. */
static inline struct snapshot_cache *job_cache(const struct job *job) {
    return job->member.cache ? cache_of(job->member.cache) : NULL;
}

/* Makes the trainer a rank of the job that the hello names. Appends to `ticket` if the hello asks
 * for one. */
int job_add_trainer(struct jobs *jobs, struct trainer *trainer, const Pb__Hello *hello,
                    struct buffer *ticket, struct error *err);

/* The trainer has gone. The rounds that need no more of it go on. */
void job_remove_trainer(struct trainer *trainer);

/* Sends a request's outcome, with `err` as its failure unless that is NULL. */
void trainer_answer(struct trainer *trainer, uint64_t request, Pb__Outcome outcome,
                    const struct error *err);

/* The daemon is stopping: the rounds that all of its ranks have called are the last. */
void jobs_stop(struct jobs *jobs);

/* Enforces deadlines, and frees the jobs that are over. */
void jobs_tick(struct jobs *jobs);

bool job_has_process(const struct job *job, pid_t pid);
bool jobs_in_flight(const struct jobs *jobs);
bool jobs_may_need_gpu_worker(const struct jobs *jobs);
