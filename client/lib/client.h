/* A connection to the daemon, with the thread that listens to it, and the requests on it. */
#pragma once

#include <pthread.h>

#include "client/lib/dial.h"
#include "client/lib/gpu/shards.h"
#include "client/lib/root.h"
#include "client/lib/state.h"
#include "common/base/pool.h"
#include "common/copy/mapping.h"

enum request_kind {
    REQUEST_SAVE,
    REQUEST_LOAD,
    REQUEST_QUERY,
    REQUEST_REFUSE,
    REQUEST_RESUME,
};

/* A request's message, while it may have to be sent to another daemon. */
struct repeat {
    struct buffer frame;
    int descriptors[4];
    size_t count;
    unsigned times;
    bool awaited; /* the daemon has turned it down, and is about to send this rank away */
};

/* Under its client's mutex. */
struct dcp_request {
    dcp_client *client;
    uint64_t id, sequence;
    enum request_kind kind;
    dcp_state *state; /* while it is borrowed */
    struct gpu_shards *gpu;
    struct transfer *transfer;
    struct repeat repeat;
    bool lazy, caller_confirms; /* DCP_LAZY and DCP_CONFIRM */
    bool copied, staged, done, cancelled;
    bool interrupted; /* it has failed because a daemon went away */
    bool expendable;  /* and then counts as skipped */
    bool skipped;
    int64_t step; /* that the closing of a root has left durable */
    bool owned;   /* by a caller, who will free it */
    struct error error;
    struct buffer names, warnings, notices;
    struct dcp_report report;   /* with a size of 0 until there is one */
    uint64_t written, to_write; /* by an export */
    TAILQ_ENTRY(dcp_request) link;
};

struct dcp_client {
    atomic_uint references; /* the caller's, and one for each request that a caller owns */
    bool forked;            /* this is a child's copy, which has no threads and no socket */
    struct line line;       /* changed by the listener, under the mutex */
    Pb__Hello *hello;
    pthread_t listener;
    struct pool *pool;
    struct mappings mappings; /* the listener's */
    unsigned copy_threads;    /* 0 to choose */
    uint32_t rank, world_size;

    /* The stepping thread's, which changes the first two under the mutex. */
    struct step_page *_Atomic step_page;
    int step_page_descriptor;
    bool requested;   /* the next call is a save that was asked for */
    atomic_bool held; /* it is waiting for the daemon */

    atomic_uint requesting;  /* calls of dcp_request_save() that may be using the step page */
    atomic_bool new_request; /* dcp_step() has yet to wait for its target */

    pthread_mutex_t call_mutex; /* one call at a time; taken before the others */
    pthread_mutex_t send_mutex; /* taken last */
    pthread_mutex_t mutex;      /* for the rest */
    pthread_cond_t changed;
    TAILQ_HEAD(, dcp_request) requests; /* those without an outcome */
    uint64_t next_id, next_sequence;
    struct hash sent_layouts[2];  /* that the daemon has, of the last save and the last load */
    struct gpu_choice gpu_choice; /* also a call's, since no other is unstaged by then */
    struct watch watch;           /* likewise */
    struct error broken;          /* while there is no connection */
    uint64_t lost_ms;             /* when that began, until a daemon has welcomed it again */
    bool closing;
    atomic_bool keeps_notices;
    struct client_root root;
    struct error unheard; /* the first failure of a save whose request had been freed */
    TAILQ_ENTRY(dcp_client) link;
};

void client_unref(dcp_client *client);

/* Fails in a child after fork(). */
int client_check(const dcp_client *client, struct error *err);

/* A send that breaks off ends the connection, and so every request. */
void client_send(dcp_client *client, struct span frame, const int *descriptors, size_t count);
void client_tell(dcp_client *client, const Pb__ToDaemon *message, int descriptor);
void client_give_up(dcp_client *client, uint64_t request, const struct error *cause);

/* In steps.c; the client's mutex is held. Tells the daemon of the step page, if there is one. */
void steps_announce(dcp_client *client);

/* Whether all ranks make it, and so it has a sequence. */
static inline bool request_is_call(const dcp_request *request) {
    return request->kind != REQUEST_QUERY;
}

/* In request.c; the client's mutex is held. */

void request_warn(dcp_request *request, const char *warning);

/* Lets a lazy save go on, or with the name of a tensor that has `changed` fails it. */
void request_confirm(dcp_request *request, const char *changed);

/* Stops the copy, and gives the state back. The daemon has let go of the GPU shards. */
void request_release(dcp_request *request);
/* With an outcome from the daemon, or else a failure. Frees a request that nobody owns. */
void request_finish(dcp_request *request, const Pb__Outcome *outcome, const struct error *failure);
