/* This daemon as a member of jobs: its ranks, and its part in each of their rounds. */
#pragma once

#include "common/cuda/transport.h"
#include "common/export/export.h"
#include "common/tensor/shared_layout.h"
#include "daemon/daemon.h"
#include "daemon/io/copier.h"
#include "proto/job.pb-c.h"

/* Who moves a rank's bytes. */
enum copier_kind {
    COPIED_ON_HOST,
    COPIED_BY_GPU_WORKER,
    COPIED_FROM_GPU_BY_TRAINER,
};

/* A connected rank. Its session owns it. */
struct trainer {
    struct copier copier;
    pid_t pid;
    unsigned waiting; /* requests without an outcome */

    struct job *job; /* NULL unless it is seated */
    uint32_t rank;
    uint64_t next_sequence;
    struct step_page *step_page; /* while it counts steps */
    uint64_t generation;         /* how many step pages it has had */
    struct root *root;           /* that it has open */
    struct error root_error;     /* or why it could not */
    bool needs_no_gpu_worker;    /* it has copied its GPU shards itself at its last save */
    uint64_t prepared_size;      /* of the staging buffers that have been made ready for it */
    enum copier_kind prepared_for;
    TAILQ_ENTRY(trainer) link;
};

/* One attempt of a job. */
struct job {
    struct daemon *daemon;
    char *name;
    struct buffer attempt;
    bool attempt_repeats; /* as in dcp_options */
    uint32_t world_size;
    uint64_t timeout_ms, silence_ms;

    TAILQ_HEAD(, trainer) trainers;
    vec_u32 ranks; /* all that were ever seated here */
    bool complete; /* and there will be no more */
    bool bereft;   /* one of them has gone */
    uint64_t linger_until_ms;
    uint64_t broken_from;
    struct error broken;

    /* When a daemon goes away, the job is interrupted: its ranks are sent away, and come back as
     * another job of the same attempt. */
    bool interrupted, rejoined;
    struct error interruption; /* that its ranks have rejoined after */
    uint64_t first_sequence;   /* lower ones were lost to the interruption */
    uint64_t waiting_since_ms; /* for the other ranks to rejoin */

    TAILQ_HEAD(, part) parts;
    unsigned part_count;
    struct node_layout *layout; /* the last that the coordinator was sent */
    struct node_plan *plan;     /* the last that it answered with */
    uint64_t progress_ms;
    VEC(struct remembered_file) frozen_files;
    vec_u64 probed; /* the devices that it has been found able to commit to */

    struct vault *vault;    /* that it has claimed */
    struct buffer warnings; /* for its next outcome, each with a NUL */
    unsigned warned;

    TAILQ_HEAD(, waiter) waiters;
    bool holding; /* its ranks, while the coordinator chooses a step */

    /* If the coordinator is in this daemon. */
    struct coordinator *coordinator;
    uint64_t id;               /* new for each job, even if a launcher reuses an attempt */
    struct job_server *server; /* unless the daemon's own serves the job */
    VEC(struct downlink *) downlinks;
    struct intern downlink_tokens;

    /* The way to the coordinator: an uplink, or else mail as its member number `member`. */
    struct uplink *uplink;
    struct shown host;           /* the coordinator's, as this node knows it */
    struct shown interface_host; /* this node's address on --peer-interface, or empty */
    bool plain;                  /* without TLS */
    uint32_t member;
    unsigned mail; /* messages on their way within this daemon */
    bool mail_lost;
    bool abandoned; /* no order will come any more */

    uint64_t saves, loads, failures, plans, waits;
    uint64_t transport_bytes[TRANSPORTS];
    struct buffer transport, transport_reason; /* of its last call with GPU shards */
    char *last_durable;
    struct error last_error;
    TAILQ_ENTRY(job) link;
};

/* Appends to `ticket` if the hello asks for one. */
int job_seat(struct daemon *daemon, struct trainer *trainer, const Pb__Hello *hello,
             struct buffer *ticket, struct error *err);

/* The trainer has gone. What needs no more of it goes on. */
void job_leave(struct trainer *trainer);

/* Takes the message and the folder's descriptor, and borrows the layout. With `refusal`, the call
 * fails its round for that reason. */
void job_call(struct trainer *trainer, Pb__ToDaemon *message, int descriptor,
              struct shared_layout *layout, const struct error *refusal);

/* What may come with a call besides its folder. */
struct attachments {
    struct export *export; /* or NULL */
    int gpu_socket;        /* or -1 */
};

/* Takes them, for the call that the trainer has just made. */
void job_attach(struct trainer *trainer, struct attachments attachments);

/* The trainer gives up a request. */
void job_cancel(struct trainer *trainer, uint64_t request, const struct error *cause);

/* It has found a lazy save's bytes in order. */
void job_confirm(struct trainer *trainer, uint64_t request);

void job_obey(struct job *job, const Pb__Order *order);

/* The coordinator is out of reach for good: fails every round, open or to come. With `rejoin`,
 * that is an interruption. */
void job_abandon(struct job *job, bool rejoin, const struct error *cause);

/* The daemon is stopping: the rounds that all of its ranks have called are the last. */
void jobs_stop(struct daemon *daemon);

bool job_is_named(const struct job *job, struct span name, struct span attempt);
/* A rank has exited, so whoever comes with this attempt now is of the launcher's next start. */
static inline bool job_is_superseded(const struct job *job) {
    return job->attempt_repeats && (job->bereft || job->broken_from != UINT64_MAX);
}

bool job_has_process(const struct job *job, pid_t pid);

enum job_warning {
    WARNED_OF_WAITING = 1,
    WARNED_OF_RETENTION = 2,
    WARNED_OF_MEMORY = 4,
    WARNED_OF_PINNING = 8,
};

/* Passes a warning of each kind on to a trainer, once. */
void job_warn(struct job *job, enum job_warning kind, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

unsigned job_in_flight(const struct job *job);
bool jobs_in_flight(const struct daemon *daemon);
bool jobs_may_need_gpu_worker(const struct daemon *daemon);

/* Enforces deadlines, and frees the jobs that are over. */
void jobs_tick(struct daemon *daemon);

/* Sends the last word on a request, with `err` as its failure unless that is NULL. */
void trainer_answer(struct trainer *trainer, uint64_t request, Pb__Outcome *outcome,
                    const struct error *err);
