#include "daemon/peer/downlink.h"

#include "common/base/machine.h"
#include "common/net/address.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/peer/patience.h"
#include "daemon/peer/wire.h"

struct held_call {
    struct rpc_incoming *call;
    uint64_t until_ms;
};

struct downlink {
    struct job *job;
    uint32_t member;
    struct shown node, host;
    struct wire wire;
    struct held_call pull, watch;
    struct patience patience;
    struct error fatal;
    bool lost;
};

static void answer(struct downlink *downlink, struct rpc_incoming *call, bool with_bytes) {
    Dcpd__Parcel parcel = DCPD__PARCEL__INIT;
    parcel.coordinator = downlink->job->id;
    parcel.node = to_binary(span_of(downlink->job->daemon->node));
    wire_fill(&downlink->wire, &parcel, with_bytes);
    rpc_answer(call, &parcel, downlink->lost ? &downlink->fatal : NULL);
}

static void release(struct downlink *downlink, struct held_call *held) {
    if (held->call)
        answer(downlink, held->call, held == &downlink->pull);
    held->call = NULL;
}

static void on_watch_gone(void *context) {
    struct downlink *downlink = context;
    patience_closed(&downlink->patience, now_ms());
    release(downlink, &downlink->watch);
}

const char *downlink_host(const struct downlink *downlink) {
    return host_is_loopback(downlink->host.text) ? "" : downlink->host.text;
}

void downlink_send(struct downlink *downlink, const Pb__Order *order) {
    if (!downlink->fatal.code && wire_put(&downlink->wire, order, &downlink->fatal) == 0)
        release(downlink, &downlink->pull);
}

static struct span token_of(const Dcpd__Parcel *parcel) {
    return (struct span){(const uint8_t *)&parcel->member, sizeof parcel->member};
}

/* A member whose ranks rejoin may be here before this daemon has noticed the interruption. */
static bool is_meant(const struct job *job, const Dcpd__Parcel *parcel) {
    if (parcel->coordinator)
        return parcel->coordinator == job->id;
    return intern_find(&job->downlink_tokens, token_of(parcel)) != NO_INDEX ||
           (!job->interrupted && !job_is_superseded(job) &&
            job->rejoined == (bool)parcel->rejoining &&
            !(job->rejoined && coordinator_complete(job->coordinator)));
}

static int find_job(struct daemon *daemon, const struct job_server *only,
                    const Dcpd__Parcel *parcel, struct job **out, struct error *err) {
    if (parcel->protocol != PEER_PROTOCOL)
        return error_set(err, -EINVAL,
                         "its dcpd " DCPD_VERSION " is of another release; upgrade %s",
                         parcel->protocol > PEER_PROTOCOL ? "it" : "this node's");
    struct job *job;
    TAILQ_FOREACH(job, &daemon->jobs, link)
        if (job->coordinator && (!only || job->server == only) &&
            job_is_named(job, from_binary(parcel->job), from_binary(parcel->attempt)) &&
            is_meant(job, parcel))
            break;
    if (!job)
        return error_set(err, -ENOENT, "this attempt of the job has ended there");
    if (job->world_size != parcel->world_size)
        return error_set(err, -EINVAL, "the job has %u ranks there, and %u here", job->world_size,
                         parcel->world_size);
    *out = job;
    return 0;
}

static int find_or_add(struct job *job, const Dcpd__Parcel *parcel, struct downlink **out,
                       struct error *err) {
    struct span token = token_of(parcel);
    uint32_t index = intern_find(&job->downlink_tokens, token);
    if (index != NO_INDEX) {
        *out = job->downlinks.at[index];
        return 0;
    }
    struct downlink *downlink = malloc(sizeof *downlink);
    if (!downlink || !vec_reserve(&job->downlinks, 1) ||
        intern_add(&job->downlink_tokens, token, NULL) < 0) {
        free(downlink);
        return error_memory(err);
    }
    *downlink = (struct downlink){.job = job, .node = show_text(from_binary(parcel->node))};
    *out = job->downlinks.at[job->downlinks.count++] = downlink;
    downlink->member = coordinator_add_member(job->coordinator, downlink->node.text, downlink);
    if (downlink->member == NO_INDEX) {
        error_format(&downlink->fatal, -EINVAL, 0,
                     "the job has all its ranks already; give each launch a new attempt");
        downlink->lost = true;
    }
    return 0;
}

static void take(struct downlink *downlink, const Dcpd__Parcel *parcel) {
    patience_renew(&downlink->patience, now_ms());
    int r = downlink->fatal.code ? 0 : wire_take(&downlink->wire, parcel);
    void *report;
    while (r >= 0 && !downlink->fatal.code &&
           (r = frame_next(&downlink->wire.in, &pb__report__descriptor, &report)) > 0)
        coordinator_report(downlink->job->coordinator, downlink->member, report);
    if (r < 0)
        error_format(&downlink->fatal, r, 1, "reading the reports of node %s", downlink->node.text);
}

/* Answers the call whose place this one takes. */
static void hold(struct downlink *downlink, struct held_call *held, struct rpc_incoming *call,
                 uint64_t wait_ms) {
    release(downlink, held);
    *held = (struct held_call){call, now_ms() + MIN(wait_ms, downlink->job->silence_ms / 4)};
}

void downlink_serve(struct daemon *daemon, const struct job_server *only, struct rpc_incoming *call,
                    enum peer_method method, struct span request) {
    Dcpd__Parcel *parcel = message_unpack(&dcpd__parcel__descriptor, request);
    struct error err;
    struct job *job = NULL;
    struct downlink *downlink = NULL;
    int r = parcel            ? find_job(daemon, only, parcel, &job, &err)
            : errno == ENOMEM ? error_memory(&err)
                              : error_set(&err, -EINVAL, "the request is malformed");
    if (r < 0 || find_or_add(job, parcel, &downlink, &err) < 0) {
        rpc_answer(call, NULL, &err);
        message_free(parcel);
        return;
    }
    if (!*downlink->host.text)
        downlink->host =
            parcel->host.len ? show_text(from_binary(parcel->host)) : rpc_caller_host(call);
    take(downlink, parcel);
    if (method == PEER_PUSH || downlink->lost) {
        answer(downlink, call, false);
    } else if (method == PEER_PULL) {
        hold(downlink, &downlink->pull, call, parcel->wait_ms);
        if (wire_has_unsent(&downlink->wire))
            release(downlink, &downlink->pull);
    } else {
        hold(downlink, &downlink->watch, call, parcel->wait_ms);
        patience_heard(&downlink->patience, now_ms());
        rpc_watch(call, on_watch_gone, downlink);
    }
    message_free(parcel);
}

static void check(struct downlink *downlink, bool needed, uint64_t now) {
    const struct job *job = downlink->job;
    if (!downlink->fatal.code && patience_over(&downlink->patience, needed, job->silence_ms, now)) {
        if (downlink->patience.closed_ms)
            error_format(&downlink->fatal, -ECONNRESET, 0,
                         "the dcpd of node %s has exited or closed its connection",
                         downlink->node.text);
        else
            error_format(&downlink->fatal, -ETIMEDOUT, 0,
                         "node %s has been silent for %s; it may be stopped or cut off "
                         "(DCPD_SILENCE)",
                         downlink->node.text, show_duration(job->silence_ms).text);
    }
    if (downlink->fatal.code) {
        downlink->lost = true;
        coordinator_lose(job->coordinator, downlink->member, &downlink->fatal);
    }
    /* A tick early, so that the answer is never late. */
    if (downlink->lost || now + HEARTBEAT_MS >= downlink->pull.until_ms)
        release(downlink, &downlink->pull);
    if (downlink->lost || now + HEARTBEAT_MS >= downlink->watch.until_ms)
        release(downlink, &downlink->watch);
}

void downlinks_tick(struct job *job) {
    uint64_t now = now_ms();
    bool busy = job->downlinks.count && coordinator_busy(job->coordinator);
    for (size_t i = 0; i < job->downlinks.count; i++) {
        struct downlink *downlink = job->downlinks.at[i];
        if (!downlink->lost)
            check(downlink, busy || wire_has_unsent(&downlink->wire), now);
    }
}

bool downlinks_busy(const struct job *job) {
    for (size_t i = 0; i < job->downlinks.count; i++)
        if (!job->downlinks.at[i]->lost && wire_has_unsent(&job->downlinks.at[i]->wire))
            return true;
    return false;
}

void downlinks_close(struct job *job) {
    for (size_t i = 0; i < job->downlinks.count; i++) {
        struct downlink *downlink = job->downlinks.at[i];
        release(downlink, &downlink->pull);
        release(downlink, &downlink->watch);
        wire_free(&downlink->wire);
        free(downlink);
    }
    vec_free(&job->downlinks);
    intern_free(&job->downlink_tokens);
}
