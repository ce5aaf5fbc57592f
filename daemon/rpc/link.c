#include "daemon/rpc/link.h"

#include "common/base/machine.h"
#include "daemon/rpc/downlink.h"
#include "daemon/rpc/peers.h"
#include "daemon/rpc/uplink.h"

/* A message between a member and a coordinator in the same daemon. */
struct local_message {
    struct work work;
    struct job_link *link;
    void *message;
};

static void *take_message(struct work *work, struct job_link **link) {
    struct local_message *local = CONTAINER_OF(work, struct local_message, work);
    void *message = local->message;
    *link = local->link;
    (*link)->local_messages--;
    free(local);
    return message;
}

static void deliver_report(struct work *work) {
    struct job_link *link;
    Pb__Report *report = take_message(work, &link);
    coordinator_receive(link->coordinator, link->member_number, report);
}

static void deliver_order(struct work *work) {
    struct job_link *link;
    Pb__Order *order = take_message(work, &link);
    link->calls->receive(link, order);
    message_free(order);
}

static void report_lost_message(struct work *work) {
    struct job_link *link = CONTAINER_OF(work, struct job_link, lost_message);
    struct error err;
    error_format(&err, -ENOMEM, 0, "dcpd on node %s ran out of memory", link->peers->node->name);
    link->local_messages--;
    link->local_message_lost = false;
    link_give_up(link, &err);
}

/* The failure takes the lost message's place in the queue, so it cannot hit a much later call. */
static void lose_message(struct job_link *link) {
    if (link->local_message_lost)
        return;
    link->local_message_lost = true;
    link->lost_message = (struct work){.done = report_lost_message};
    link->local_messages++;
    work_submit(link->peers->node->workers, &link->lost_message);
}

static void send_locally(struct job_link *link, const void *message,
                         void (*deliver)(struct work *)) {
    void *copy = message_copy(message);
    struct local_message *local = copy ? malloc(sizeof *local) : NULL;
    if (!local) {
        message_free(copy);
        lose_message(link);
        return;
    }
    *local = (struct local_message){.work.done = deliver, .link = link, .message = copy};
    link->local_messages++;
    work_submit(link->peers->node->workers, &local->work);
}

void link_send_report(struct job_link *link, const Pb__Report *report) {
    if (link->uplink)
        uplink_send(link->uplink, report);
    else
        send_locally(link, report, deliver_report);
}

void link_send_order(struct job_link *link, void *peer, const Pb__Order *order) {
    if (peer)
        downlink_send(peer, order);
    else
        send_locally(link, order, deliver_order);
}

const char *link_peer_host(void *peer) {
    return peer ? downlink_host(peer) : "";
}

void link_init(struct job_link *link, struct peers *peers, struct member *member,
               const struct link_calls *calls) {
    *link =
        (struct job_link){.peers = peers, .member = member, .calls = calls, .id = random_u64() | 1};
    TAILQ_INSERT_TAIL(&peers->links, link, in_peers);
}

static int start_coordinator(struct job_link *link, struct error *err) {
    const struct job_settings *job = &link->member->job;
    struct checkpoint_id first_id = {link->peers->node->id, random_u64() << 32};
    if (!link->coordinator)
        link->coordinator = coordinator_new(link->calls->coordinator_host, link, first_id,
                                            job->world_size, job->timeout_ms);
    return link->coordinator ? 0 : error_memory(err);
}

static char *text_of(ProtobufCBinaryData bytes) {
    return strndup(bytes.len ? (const char *)bytes.data : "", bytes.len);
}

int link_open(struct job_link *link, const Pb__Hello *hello, struct error *err) {
    if (hello->coordinator.len) {
        /* Rank 0's own daemon dials too, since it cannot tell from an address that it is meant. */
        char *coordinator = text_of(hello->coordinator);
        int r = coordinator ? peers_join(link, coordinator, err) : error_memory(err);
        free(coordinator);
        return r;
    }
    int r = start_coordinator(link, err);
    if (r < 0)
        return r;
    link->member_number = coordinator_add_member(link->coordinator, link->peers->node->name, NULL);
    return link->member_number != NO_INDEX ? 0 : error_memory(err);
}

int link_coordinate(struct job_link *link, const Pb__Hello *hello, struct buffer *ticket,
                    struct error *err) {
    int r = start_coordinator(link, err);
    if (r < 0 || !hello->ticket_host.len)
        return r;
    char *text = text_of(hello->rejoining ? hello->ticket : hello->ticket_host);
    if (!text)
        return error_memory(err);
    r = hello->rejoining ? peers_reuse_ticket(link, text, err)
                         : peers_issue_ticket(link, text, ticket, err);
    free(text);
    return r;
}

void link_give_up(struct job_link *link, const struct error *cause) {
    if (link->uplink)
        uplink_hang_up(link->uplink);
    else
        coordinator_lose(link->coordinator, link->member_number, cause);
    link->calls->lose_coordinator(link, true, cause);
}

void link_tick(struct job_link *link, bool needed) {
    if (link->uplink)
        uplink_tick(link->uplink, needed);
    downlinks_tick(link);
    if (link->coordinator)
        coordinator_tick(link->coordinator);
}

bool link_busy(const struct job_link *link) {
    return link->local_messages || (link->uplink && uplink_busy(link->uplink)) ||
           downlinks_busy(link) || (link->coordinator && coordinator_busy(link->coordinator));
}

void link_close(struct job_link *link) {
    TAILQ_REMOVE(&link->peers->links, link, in_peers);
    uplink_close(link->uplink);
    downlinks_close(link);
    peers_leave(link);
    coordinator_free(link->coordinator);
}
