#include "daemon/rpc/downlink.h"

#include "common/base/machine.h"
#include "common/net/address.h"
#include "daemon/core/coordinator/coordinator.h"
#include "daemon/rpc/message_stream.h"
#include "daemon/rpc/peer_timeout.h"

/* How long a daemon that is stopping waits for a member to acknowledge its last orders. A member
 * that ends between two of its calls is only silent, since no connection is seen to close. */
enum {
    LAST_ORDERS_MS = 5000
};

struct held_call {
    struct rpc_incoming *call;
    uint64_t until_ms;
};

struct downlink {
    struct job_link *link;
    uint32_t member;
    struct shown node, host;
    struct message_stream stream;
    struct held_call pull, watch;
    struct peer_timeout timeout;
    uint64_t last_orders_ms; /* when the wait of LAST_ORDERS_MS began, or 0 */
    struct error fatal;
    bool lost;
};

static void answer(struct downlink *downlink, struct rpc_incoming *call, bool with_bytes) {
    Dcpd__Packet packet = DCPD__PACKET__INIT;
    packet.coordinator = downlink->link->id;
    packet.node = to_binary(span_of(downlink->link->peers->node->name));
    message_stream_fill(&downlink->stream, &packet, with_bytes);
    rpc_answer(call, &packet, downlink->lost ? &downlink->fatal : NULL);
}

static void release(struct downlink *downlink, struct held_call *held) {
    if (held->call)
        answer(downlink, held->call, held == &downlink->pull);
    held->call = NULL;
}

static void on_watch_gone(void *context) {
    struct downlink *downlink = context;
    peer_timeout_closed(&downlink->timeout, now_ms());
    release(downlink, &downlink->watch);
}

const char *downlink_host(const struct downlink *downlink) {
    return host_is_loopback(downlink->host.text) ? "" : downlink->host.text;
}

void downlink_send(struct downlink *downlink, const Pb__Order *order) {
    if (!downlink->fatal.code &&
        message_stream_put(&downlink->stream, order, &downlink->fatal) == 0)
        release(downlink, &downlink->pull);
}

static struct span token_of(const Dcpd__Packet *packet) {
    return (struct span){(const uint8_t *)&packet->member, sizeof packet->member};
}

/* A member whose ranks rejoin may be here before this daemon has noticed the interruption. */
static bool is_meant(const struct job_link *link, const Dcpd__Packet *packet) {
    if (packet->coordinator)
        return packet->coordinator == link->id;
    return intern_find(&link->downlink_tokens, token_of(packet)) != NO_INDEX ||
           (!link->member->interrupted && !member_is_superseded(link->member) &&
            link->member->rejoined == (bool)packet->rejoining &&
            !(link->member->rejoined && coordinator_has_all_ranks(link->coordinator)));
}

static int find_link(struct peers *peers, const struct job_server *only, const Dcpd__Packet *packet,
                     struct job_link **out, struct error *err) {
    if (packet->protocol != PROTOCOL)
        return error_set(
            err, -EINVAL,
            "its dcpd " DCPD_VERSION
            " is of another release; install one release on every node, and restart each dcpd");
    struct job_link *link;
    TAILQ_FOREACH(link, &peers->links, in_peers)
        if (link->coordinator && (!only || link->server == only) &&
            member_is_named(link->member, from_binary(packet->job), from_binary(packet->attempt)) &&
            is_meant(link, packet))
            break;
    if (!link)
        return error_set(err, -ENOENT, "this attempt of the job has ended there");
    if (link->member->job.world_size != packet->world_size)
        return error_set(err, -EINVAL, "the job has %u ranks there, and %u here",
                         link->member->job.world_size, packet->world_size);
    *out = link;
    return 0;
}

static int find_or_add(struct job_link *link, const Dcpd__Packet *packet, struct downlink **out,
                       struct error *err) {
    struct span token = token_of(packet);
    uint32_t index = intern_find(&link->downlink_tokens, token);
    if (index != NO_INDEX) {
        *out = link->downlinks.at[index];
        return 0;
    }
    struct downlink *downlink = malloc(sizeof *downlink);
    if (!downlink || !vec_reserve(&link->downlinks, 1) ||
        intern_add(&link->downlink_tokens, token, NULL) < 0) {
        free(downlink);
        return error_memory(err);
    }
    *downlink = (struct downlink){.link = link, .node = show_text(from_binary(packet->node))};
    *out = link->downlinks.at[link->downlinks.count++] = downlink;
    downlink->member = coordinator_add_member(link->coordinator, downlink->node.text, downlink);
    if (downlink->member == NO_INDEX) {
        error_format(&downlink->fatal, -EINVAL, 0,
                     "the job has all its ranks already; give each launch a new attempt");
        downlink->lost = true;
    }
    return 0;
}

static void take(struct downlink *downlink, const Dcpd__Packet *packet) {
    peer_timeout_renew(&downlink->timeout, now_ms());
    int r = downlink->fatal.code ? 0 : message_stream_take(&downlink->stream, packet);
    void *report;
    while (r >= 0 && !downlink->fatal.code &&
           (r = frame_next(&downlink->stream.in, &pb__report__descriptor, &report)) > 0)
        coordinator_receive(downlink->link->coordinator, downlink->member, report);
    if (r < 0)
        error_format(&downlink->fatal, r, 1, "reading the reports of node %s", downlink->node.text);
}

/* Keeps the call unanswered for up to `wait_ms`, and answers the call that it replaces. */
static void hold(struct downlink *downlink, struct held_call *held, struct rpc_incoming *call,
                 uint64_t wait_ms) {
    release(downlink, held);
    *held = (struct held_call){call,
                               now_ms() + MIN(wait_ms, downlink->link->member->job.silence_ms / 4)};
}

void downlink_serve(struct peers *peers, const struct job_server *only, struct rpc_incoming *call,
                    enum peer_method method, struct span request) {
    Dcpd__Packet *packet = message_unpack(&dcpd__packet__descriptor, request);
    struct error err;
    struct job_link *link = NULL;
    struct downlink *downlink = NULL;
    int r = packet            ? find_link(peers, only, packet, &link, &err)
            : errno == ENOMEM ? error_memory(&err)
                              : error_set(&err, -EINVAL, "the request is malformed");
    if (r < 0 || find_or_add(link, packet, &downlink, &err) < 0) {
        rpc_answer(call, NULL, &err);
        message_free(packet);
        return;
    }
    if (!*downlink->host.text)
        downlink->host =
            packet->host.len ? show_text(from_binary(packet->host)) : rpc_caller_host(call);
    take(downlink, packet);
    if (method == PEER_PUSH || downlink->lost) {
        answer(downlink, call, false);
    } else if (method == PEER_PULL) {
        hold(downlink, &downlink->pull, call, packet->wait_ms);
        if (message_stream_has_unsent(&downlink->stream))
            release(downlink, &downlink->pull);
    } else {
        hold(downlink, &downlink->watch, call, packet->wait_ms);
        peer_timeout_heard(&downlink->timeout, now_ms());
        rpc_watch(call, on_watch_gone, downlink);
    }
    message_free(packet);
}

static void check(struct downlink *downlink, bool needed, uint64_t now) {
    const struct job_link *link = downlink->link;
    if (!downlink->fatal.code &&
        peer_timeout_over(&downlink->timeout, needed, link->member->job.silence_ms, now)) {
        if (downlink->timeout.closed_ms)
            error_format(&downlink->fatal, -ECONNRESET, 0,
                         "the dcpd of node %s has exited or closed its connection",
                         downlink->node.text);
        else
            error_format(&downlink->fatal, -ETIMEDOUT, 0,
                         "node %s has been silent for %s; it may be stopped or cut off "
                         "(DCPD_SILENCE)",
                         downlink->node.text, show_duration(link->member->job.silence_ms).text);
    }
    if (downlink->fatal.code) {
        downlink->lost = true;
        coordinator_lose(link->coordinator, downlink->member, &downlink->fatal);
    }
    /* The calls are answered a tick early, so that the answer is never late. */
    if (downlink->lost || now + HEARTBEAT_MS >= downlink->pull.until_ms)
        release(downlink, &downlink->pull);
    if (downlink->lost || now + HEARTBEAT_MS >= downlink->watch.until_ms)
        release(downlink, &downlink->watch);
}

static void limit_last_orders(struct downlink *downlink, bool coordinator_is_busy, uint64_t now) {
    if (!downlink->link->member->stopping || coordinator_is_busy ||
        !message_stream_has_unsent(&downlink->stream))
        downlink->last_orders_ms = 0;
    else if (!downlink->last_orders_ms)
        downlink->last_orders_ms = now;
    else if (now - downlink->last_orders_ms >= LAST_ORDERS_MS && !downlink->fatal.code)
        error_format(&downlink->fatal, -ESHUTDOWN, 0, "dcpd is shutting down");
}

void downlinks_tick(struct job_link *link) {
    uint64_t now = now_ms();
    bool busy = link->downlinks.count && coordinator_busy(link->coordinator);
    for (size_t i = 0; i < link->downlinks.count; i++) {
        struct downlink *downlink = link->downlinks.at[i];
        if (downlink->lost)
            continue;
        limit_last_orders(downlink, busy, now);
        check(downlink, busy || message_stream_has_unsent(&downlink->stream), now);
    }
}

bool downlinks_busy(const struct job_link *link) {
    for (size_t i = 0; i < link->downlinks.count; i++)
        if (!link->downlinks.at[i]->lost &&
            message_stream_has_unsent(&link->downlinks.at[i]->stream))
            return true;
    return false;
}

void downlinks_close(struct job_link *link) {
    for (size_t i = 0; i < link->downlinks.count; i++) {
        struct downlink *downlink = link->downlinks.at[i];
        release(downlink, &downlink->pull);
        release(downlink, &downlink->watch);
        message_stream_free(&downlink->stream);
        free(downlink);
    }
    vec_free(&link->downlinks);
    intern_free(&link->downlink_tokens);
}
