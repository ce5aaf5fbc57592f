/* A request, from its sending to its outcome, and the functions of dcp.h that wait for it. */
#pragma once

#include "client/lib/client.h"
#include "client/lib/resend.h"
#include "client/lib/transfer.h"

enum request_kind {
    REQUEST_SAVE,
    REQUEST_LOAD,
    REQUEST_QUERY,
    REQUEST_REFUSE,
    REQUEST_RESUME,
};

/* The client's mutex guards every field. */
struct dcp_request {
    dcp_client *client;
    uint64_t id, sequence;
    enum request_kind kind;
    dcp_state *state; /* NULL once the request no longer uses it */
    struct gpu_shards *gpu;
    struct transfer *transfer;
    struct resend resend;
    bool lazy, caller_confirms; /* DCP_LAZY and DCP_CONFIRM */
    bool copied, staged, done, cancelled;
    bool interrupted; /* it failed because a daemon went away */
    bool skippable;   /* if it is interrupted, it counts as skipped and not as failed */
    bool skipped;
    int64_t step; /* for the closing of a root: the newest durable step */
    bool owned;   /* a caller has yet to call dcp_request_free() */
    struct error error;
    struct buffer names, warnings, notices;
    struct dcp_report report;   /* its size is 0 until a save has succeeded */
    uint64_t written, to_write; /* the progress of an export or a load, in bytes */
    TAILQ_ENTRY(dcp_request) link;
};

/* Whether every rank makes the request. Only such a request has a sequence. */
static inline bool request_is_call(const dcp_request *request) {
    return request->kind != REQUEST_QUERY;
}

/* ---- For the caller's thread. These functions take the client's mutex. ---- */

/* Waits until the client's previous call is staged or done, and there is room for a request. */
void requests_wait_for_turn(dcp_client *client);

/* Waits until no request is in flight. */
void requests_wait_for_all(dcp_client *client);

/* Numbers the message and sends it, without its layout if the daemon has that layout already. The
 * call mutex is held. After a success the receiver thread will finish the request, even if there
 * is no connection. */
int request_send(dcp_request *request, Pb__ToDaemon *message, const int *descriptors, size_t count,
                 struct error *err);

/* `started` is the result of the function that made the request, and is returned if it is an error.
 * Otherwise this waits for the outcome, frees the request and returns the outcome's code. */
int request_wait_and_free(int started, dcp_request *request);

/* ---- The caller of these functions holds the client's mutex. ---- */

/* Prints a warning, or keeps it for dcp_request_notices(). */
void request_warn(dcp_request *request, const char *warning);

/* Lets a lazy save go on. If `changed` is the name of a tensor, fails the save instead. */
void request_confirm(dcp_request *request, const char *changed);

/* Stops the copy and releases the state. The daemon must have closed the GPU shards. */
void request_release(dcp_request *request);

/* Ends the request with the daemon's `outcome`, or with `failure` if the outcome is NULL. Frees the
 * request if its caller has let go of it. */
void request_finish(dcp_request *request, const Pb__Outcome *outcome, const struct error *failure);
