#include "daemon/rpc/uplink.h"

#include "common/base/machine.h"
#include "common/net/address.h"
#include "daemon/rpc/credentials.h"
#include "daemon/rpc/message_stream.h"
#include "daemon/rpc/peer_timeout.h"
#include "daemon/rpc/peers.h"

/* How long an address gets to answer before the next is tried. It doubles each time round, since a
 * coordinator with thousands of members may be slow. */
enum {
    FIRST_TRY_MS = 1000
};

/* The call of one method, if one is under way. */
struct method_call {
    struct uplink *uplink;
    struct rpc_outgoing *call;
};

struct uplink {
    struct job_link *link;
    vec_hosts hosts;
    struct shown port;
    struct credentials credentials;
    size_t tries;          /* addresses that have been dialled, going round the hosts */
    uint64_t try_until_ms; /* when the next address is tried */
    bool reached;          /* that address has answered */
    struct shown address, own_host;
    struct shown node; /* the coordinator's, once it has answered */
    uint64_t member, coordinator;
    struct rpc_channel *channel;
    struct method_call calls[PEER_METHODS];
    struct message_stream stream;
    struct peer_timeout timeout;
    uint64_t needed_since_ms;
    struct error last_failure; /* of the last call that failed */
    struct error fatal;
};

static void on_reply(void *context, struct span reply, const struct error *err);

static void call(struct uplink *uplink) {
    const struct job_link *link = uplink->link;
    /* The coordinator that answers next may be that of the launcher's next start. */
    if (uplink->fatal.code || link->member->coordinator_lost ||
        (!uplink->coordinator && member_is_superseded(link->member)))
        return;
    Dcpd__Packet packet = DCPD__PACKET__INIT;
    packet.protocol = PROTOCOL;
    packet.job = to_binary(span_of(link->member->job.name));
    packet.attempt = to_binary(buffer_span(&link->member->job.attempt));
    packet.world_size = link->member->job.world_size;
    packet.node = to_binary(span_of(link->peers->node->name));
    packet.host = to_binary(span_of(uplink->coordinator ? "" : uplink->own_host.text));
    packet.rejoining = link->member->rejoined;
    packet.member = uplink->member;
    packet.coordinator = uplink->coordinator;
    /* Even after a call that is lost, there is time for another before anyone gives up. */
    packet.wait_ms = link->member->job.silence_ms / 4;
    for (enum peer_method method = 0; method < PEER_METHODS; method++) {
        struct method_call *pending = &uplink->calls[method];
        bool due = method == PEER_PUSH ? message_stream_has_unsent(&uplink->stream)
                                       : uplink->coordinator != 0;
        if (pending->call || !due)
            continue;
        message_stream_fill(&uplink->stream, &packet, method == PEER_PUSH);
        pending->uplink = uplink;
        pending->call = rpc_call(uplink->channel, peer_methods[method], &packet, 2 * packet.wait_ms,
                                 on_reply, pending);
    }
}

void uplink_hang_up(struct uplink *uplink) {
    for (enum peer_method method = 0; method < PEER_METHODS; method++) {
        rpc_cancel(uplink->calls[method].call);
        uplink->calls[method].call = NULL;
    }
}

static void note_failure(struct uplink *uplink, const struct error *err) {
    uplink->last_failure = *err;
    uplink->reached |= err->code == -ENOENT;
    if (err->code == -ECONNREFUSED && !uplink->reached) {
        uplink->try_until_ms = 0;
        if (uplink->tries < uplink->hosts.count)
            return;
    }
    bool early =
        err->code == -ENOENT || (err->code == -ECONNREFUSED && uplink->link->member->rejoined);
    if (early && !uplink->coordinator)
        peer_timeout_heard(&uplink->timeout, now_ms()); /* Rank 0 has yet to arrive there. */
    else if (err->code == -ECONNREFUSED)
        peer_timeout_closed(&uplink->timeout, now_ms());
    else if (err->code != -ETIMEDOUT)
        uplink->fatal = *err;
}

static void on_reply(void *context, struct span reply, const struct error *err) {
    struct method_call *pending = context;
    struct uplink *uplink = pending->uplink;
    pending->call = NULL;
    if (err) {
        note_failure(uplink, err);
        return;
    }
    uplink->reached = true;
    Dcpd__Packet *packet = message_unpack(&dcpd__packet__descriptor, reply);
    int r = packet ? message_stream_take(&uplink->stream, packet) : -errno;
    if (packet && r == 0 && !uplink->coordinator) {
        uplink->coordinator = packet->coordinator;
        uplink->node = show_text(from_binary(packet->node));
    }
    message_free(packet);
    peer_timeout_heard(&uplink->timeout, now_ms());
    void *order;
    while (r >= 0 && (r = frame_next(&uplink->stream.in, &pb__order__descriptor, &order)) > 0) {
        uplink->link->calls->receive(uplink->link, order);
        message_free(order);
    }
    if (r < 0)
        error_format(&uplink->fatal, r, 1, "reading its orders");
    call(uplink);
}

static int dial_next(struct uplink *uplink, struct error *err) {
    struct job_link *link = uplink->link;
    size_t round = uplink->tries / uplink->hosts.count;
    link->host = uplink->hosts.at[uplink->tries++ % uplink->hosts.count];
    uplink->try_until_ms = now_ms() + ((uint64_t)FIRST_TRY_MS << MIN(round, 4));
    uplink->address = show_host_port(link->host.text, uplink->port.text);
    if (!network_address_towards(link->host.text, false, &uplink->own_host))
        *uplink->own_host.text = '\0';
    uplink_hang_up(uplink);
    rpc_channel_close(uplink->channel);
    struct rpc *rpc = peers_rpc(link->peers);
    uplink->channel = rpc ? rpc_dial(rpc, uplink->address.text, &uplink->credentials) : NULL;
    return uplink->channel ? 0 : error_memory(err);
}

int uplink_open(struct job_link *link, const vec_hosts *hosts, const char *port,
                const struct credentials *credentials, struct error *err) {
    struct uplink *uplink = link->uplink = calloc(1, sizeof *uplink);
    if (!uplink)
        return error_memory(err);
    uplink->link = link;
    uplink->member = random_u64();
    uplink->port = show_text(span_of(port));
    uplink->needed_since_ms = now_ms();
    peer_timeout_heard(&uplink->timeout, now_ms());
    bool ok = credentials_copy(&uplink->credentials, credentials);
    for (size_t i = 0; ok && i < hosts->count; i++)
        ok = vec_push(&uplink->hosts, hosts->at[i]);
    return ok ? dial_next(uplink, err) : error_memory(err);
}

void uplink_send(struct uplink *uplink, const Pb__Report *report) {
    if (!uplink->fatal.code && message_stream_put(&uplink->stream, report, &uplink->fatal) == 0)
        call(uplink);
}

static void give_up(struct uplink *uplink) {
    struct job_link *link = uplink->link;
    struct error cause = uplink->fatal;
    error_prefix(&cause, "node %s has lost the coordinator%s%s at %s", link->peers->node->name,
                 uplink->coordinator ? " on node " : "", uplink->node.text, uplink->address.text);
    uplink_hang_up(uplink);
    link->calls->lose_coordinator(link, uplink->coordinator || link->member->rejoined, &cause);
}

void uplink_tick(struct uplink *uplink, bool needed) {
    struct job_link *link = uplink->link;
    if (link->member->coordinator_lost)
        return;
    uint64_t now = now_ms();
    needed |= !link->member->connected_ranks && message_stream_has_unsent(&uplink->stream);
    if (!needed || uplink->coordinator)
        uplink->needed_since_ms = now;
    if (uplink->fatal.code) {
        /* The uplink has failed already, and the first cause stays. */
    } else if (!uplink->coordinator && member_is_superseded(link->member)) {
        error_format(&uplink->fatal, -ECONNRESET, 0, "a rank here exited before it answered");
    } else if (now - uplink->needed_since_ms >= link->member->job.timeout_ms) {
        error_format(&uplink->fatal, -ETIMEDOUT, 0, "rank 0 did not connect there within %s",
                     show_duration(link->member->job.timeout_ms).text);
    } else if (peer_timeout_over(&uplink->timeout, needed, link->member->job.silence_ms, now)) {
        if (uplink->timeout.closed_ms)
            error_format(&uplink->fatal, -ECONNRESET, 0,
                         "it has exited, or refuses this node's certificate (%s)",
                         uplink->last_failure.message);
        else
            error_format(&uplink->fatal, -ETIMEDOUT, 0, "it has been silent for %s (DCPD_SILENCE)",
                         show_duration(link->member->job.silence_ms).text);
    }
    if (!uplink->fatal.code && !uplink->reached && uplink->hosts.count > 1 &&
        now >= uplink->try_until_ms)
        dial_next(uplink, &uplink->fatal);
    if (uplink->fatal.code)
        give_up(uplink);
    call(uplink);
}

bool uplink_busy(const struct uplink *uplink) {
    const struct job_link *link = uplink->link;
    return !link->member->coordinator_lost && message_stream_has_unsent(&uplink->stream) &&
           (uplink->coordinator || !(link->peers->node->stopping || link->member->rejoined));
}

const char *uplink_address(const struct uplink *uplink) {
    return uplink->address.text;
}

void uplink_close(struct uplink *uplink) {
    if (!uplink)
        return;
    uplink_hang_up(uplink);
    rpc_channel_close(uplink->channel);
    message_stream_free(&uplink->stream);
    vec_free(&uplink->hosts);
    credentials_free(&uplink->credentials);
    free(uplink);
}
