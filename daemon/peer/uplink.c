#include "daemon/peer/uplink.h"

#include "common/base/machine.h"
#include "common/net/address.h"
#include "daemon/member/steering.h"
#include "daemon/peer/keys.h"
#include "daemon/peer/patience.h"
#include "daemon/peer/peers.h"
#include "daemon/peer/wire.h"
#include "daemon/snapshot/vault.h"

/* How long an address gets to answer before the next is tried. It doubles each time round, since a
 * coordinator with thousands of members may be slow. */
enum {
    FIRST_TRY_MS = 1000
};

/* The call of one method, if one is under way. */
struct line {
    struct uplink *uplink;
    struct rpc_outgoing *call;
};

struct uplink {
    struct job *job;
    vec_hosts hosts;
    struct shown port;
    struct credentials credentials;
    size_t tries;          /* addresses that have been dialled, going round the hosts */
    uint64_t try_until_ms; /* for the last of them */
    bool reached;          /* it has answered */
    struct shown address, own_host;
    struct shown node; /* the coordinator's, once it has answered */
    uint64_t member, coordinator;
    struct rpc_channel *channel;
    struct line lines[PEER_METHODS];
    struct wire wire;
    struct patience patience;
    uint64_t needed_since_ms;
    struct error trouble; /* the last call's */
    struct error fatal;
};

static void on_reply(void *context, struct span reply, const struct error *err);

static void call(struct uplink *uplink) {
    const struct job *job = uplink->job;
    /* The coordinator that answers next may be that of the launcher's next start. */
    if (uplink->fatal.code || job->abandoned || (!uplink->coordinator && job_is_superseded(job)))
        return;
    Dcpd__Parcel parcel = DCPD__PARCEL__INIT;
    parcel.protocol = PEER_PROTOCOL;
    parcel.job = to_binary(span_of(job->name));
    parcel.attempt = to_binary(buffer_span(&job->attempt));
    parcel.world_size = job->world_size;
    parcel.node = to_binary(span_of(job->daemon->node));
    parcel.host = to_binary(span_of(uplink->coordinator ? "" : uplink->own_host.text));
    parcel.rejoining = job->rejoined;
    parcel.member = uplink->member;
    parcel.coordinator = uplink->coordinator;
    /* Even after a call that is lost, there is time for another before anyone gives up. */
    parcel.wait_ms = job->silence_ms / 4;
    for (enum peer_method method = 0; method < PEER_METHODS; method++) {
        struct line *line = &uplink->lines[method];
        bool due = method == PEER_PUSH ? wire_has_unsent(&uplink->wire) : uplink->coordinator != 0;
        if (line->call || !due)
            continue;
        wire_fill(&uplink->wire, &parcel, method == PEER_PUSH);
        line->uplink = uplink;
        line->call = rpc_call(uplink->channel, peer_methods[method], &parcel, 2 * parcel.wait_ms,
                              on_reply, line);
    }
}

void uplink_hang_up(struct uplink *uplink) {
    for (enum peer_method method = 0; method < PEER_METHODS; method++) {
        rpc_cancel(uplink->lines[method].call);
        uplink->lines[method].call = NULL;
    }
}

static void note_failure(struct uplink *uplink, const struct error *err) {
    uplink->trouble = *err;
    uplink->reached |= err->code == -ENOENT;
    if (err->code == -ECONNREFUSED && !uplink->reached) {
        uplink->try_until_ms = 0;
        if (uplink->tries < uplink->hosts.count)
            return;
    }
    bool early = err->code == -ENOENT || (err->code == -ECONNREFUSED && uplink->job->rejoined);
    if (early && !uplink->coordinator)
        patience_heard(&uplink->patience, now_ms()); /* Rank 0 has yet to arrive there. */
    else if (err->code == -ECONNREFUSED)
        patience_closed(&uplink->patience, now_ms());
    else if (err->code != -ETIMEDOUT)
        uplink->fatal = *err;
}

static void on_reply(void *context, struct span reply, const struct error *err) {
    struct line *line = context;
    struct uplink *uplink = line->uplink;
    line->call = NULL;
    if (err) {
        note_failure(uplink, err);
        return;
    }
    uplink->reached = true;
    Dcpd__Parcel *parcel = message_unpack(&dcpd__parcel__descriptor, reply);
    int r = parcel ? wire_take(&uplink->wire, parcel) : -errno;
    if (parcel && r == 0 && !uplink->coordinator) {
        uplink->coordinator = parcel->coordinator;
        uplink->node = show_text(from_binary(parcel->node));
    }
    message_free(parcel);
    patience_heard(&uplink->patience, now_ms());
    void *order;
    while (r >= 0 && (r = frame_next(&uplink->wire.in, &pb__order__descriptor, &order)) > 0) {
        job_obey(uplink->job, order);
        message_free(order);
    }
    if (r < 0)
        error_format(&uplink->fatal, r, 1, "reading its orders");
    call(uplink);
}

static int dial_next(struct uplink *uplink, struct error *err) {
    struct job *job = uplink->job;
    size_t round = uplink->tries / uplink->hosts.count;
    job->host = uplink->hosts.at[uplink->tries++ % uplink->hosts.count];
    uplink->try_until_ms = now_ms() + ((uint64_t)FIRST_TRY_MS << MIN(round, 4));
    uplink->address = show_host_port(job->host.text, uplink->port.text);
    if (!network_address_towards(job->host.text, false, &uplink->own_host))
        *uplink->own_host.text = '\0';
    uplink_hang_up(uplink);
    rpc_channel_close(uplink->channel);
    struct rpc *rpc = peers_rpc(job->daemon);
    uplink->channel = rpc ? rpc_dial(rpc, uplink->address.text, &uplink->credentials) : NULL;
    return uplink->channel ? 0 : error_memory(err);
}

int uplink_open(struct job *job, const vec_hosts *hosts, const char *port,
                const struct credentials *credentials, struct error *err) {
    struct uplink *uplink = job->uplink = calloc(1, sizeof *uplink);
    if (!uplink)
        return error_memory(err);
    uplink->job = job;
    uplink->member = random_u64();
    uplink->port = show_text(span_of(port));
    uplink->needed_since_ms = now_ms();
    patience_heard(&uplink->patience, now_ms());
    bool ok = credentials_copy(&uplink->credentials, credentials);
    for (size_t i = 0; ok && i < hosts->count; i++)
        ok = vec_push(&uplink->hosts, hosts->at[i]);
    return ok ? dial_next(uplink, err) : error_memory(err);
}

void uplink_send(struct uplink *uplink, const Pb__Report *report) {
    if (!uplink->fatal.code && wire_put(&uplink->wire, report, &uplink->fatal) == 0)
        call(uplink);
}

static void give_up(struct uplink *uplink) {
    struct job *job = uplink->job;
    struct error cause = uplink->fatal;
    error_prefix(&cause, "node %s has lost the coordinator%s%s at %s", job->daemon->node,
                 uplink->coordinator ? " on node " : "", uplink->node.text, uplink->address.text);
    uplink_hang_up(uplink);
    job_abandon(job, uplink->coordinator || job->rejoined, &cause);
}

void uplink_tick(struct uplink *uplink) {
    struct job *job = uplink->job;
    if (job->abandoned)
        return;
    uint64_t now = now_ms();
    bool needed = job_in_flight(job) || steering_busy(job) ||
                  (job->vault && vault_awaits_coordinator(job->vault)) ||
                  (TAILQ_EMPTY(&job->trainers) && wire_has_unsent(&uplink->wire));
    if (!needed || uplink->coordinator)
        uplink->needed_since_ms = now;
    if (uplink->fatal.code) {
        /* Nothing to add. */
    } else if (!uplink->coordinator && job_is_superseded(job)) {
        error_format(&uplink->fatal, -ECONNRESET, 0, "a rank here exited before it answered");
    } else if (now - uplink->needed_since_ms >= job->timeout_ms) {
        error_format(&uplink->fatal, -ETIMEDOUT, 0, "rank 0 did not connect there within %s",
                     show_duration(job->timeout_ms).text);
    } else if (patience_over(&uplink->patience, needed, job->silence_ms, now)) {
        if (uplink->patience.closed_ms)
            error_format(&uplink->fatal, -ECONNRESET, 0,
                         "it has exited, or refuses this node's certificate (%s)",
                         uplink->trouble.message);
        else
            error_format(&uplink->fatal, -ETIMEDOUT, 0, "it has been silent for %s (DCPD_SILENCE)",
                         show_duration(job->silence_ms).text);
    }
    if (!uplink->fatal.code && !uplink->reached && uplink->hosts.count > 1 &&
        now >= uplink->try_until_ms)
        dial_next(uplink, &uplink->fatal);
    if (uplink->fatal.code)
        give_up(uplink);
    call(uplink);
}

bool uplink_busy(const struct uplink *uplink) {
    const struct job *job = uplink->job;
    return !job->abandoned && wire_has_unsent(&uplink->wire) &&
           (uplink->coordinator || !(job->daemon->stopping || job->rejoined));
}

const char *uplink_address(const struct uplink *uplink) {
    return uplink->address.text;
}

void uplink_close(struct uplink *uplink) {
    if (!uplink)
        return;
    uplink_hang_up(uplink);
    rpc_channel_close(uplink->channel);
    wire_free(&uplink->wire);
    vec_free(&uplink->hosts);
    credentials_free(&uplink->credentials);
    free(uplink);
}
