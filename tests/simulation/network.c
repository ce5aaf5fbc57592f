/* A network that loses, repeats, reorders and cuts the packets of the real message streams. */
#include "tests/simulation/simulation.h"

struct packet_in_flight {
    struct node *node;
    bool to_coordinator;
    struct buffer bytes;
};

void network_send_report(struct member *member, const Pb__Report *report) {
    if (message_stream_put(&node_of(member)->own_end, report, &err) < 0)
        ck_abort();
}

void network_send_order(void *context, void *node, const Pb__Order *order) {
    (void)context;
    if (message_stream_put(&((struct node *)node)->coordinator_end, order, &err) < 0)
        ck_abort();
}

static bool is_reachable(const struct node *node) {
    return !node->dead && !node->cut_off && !world.nodes[0].dead;
}

static void send_packet(struct node *node, bool to_coordinator) {
    if (!message_stream_has_unsent(&node->own_end) &&
        !message_stream_has_unsent(&node->coordinator_end))
        return;
    Dcpd__Packet packet = DCPD__PACKET__INIT;
    message_stream_fill(to_coordinator ? &node->own_end : &node->coordinator_end, &packet, true);
    /* Any range will do, so messages are cut anywhere. */
    if (packet.bytes.len && draw(3) == 0)
        packet.bytes.len = 1 + draw(packet.bytes.len);
    for (uint64_t copies = draw(3); copies; copies--) {
        struct packet_in_flight flight = {node, to_coordinator, {0}};
        message_pack(&packet, &flight.bytes);
        if (!vec_push(&world.packets, flight))
            ck_abort();
    }
}

static void deliver(struct node *node, bool to_coordinator, struct span bytes) {
    struct message_stream *stream = to_coordinator ? &node->coordinator_end : &node->own_end;
    Dcpd__Packet *packet = message_unpack(&dcpd__packet__descriptor, bytes);
    promise(message_stream_take(stream, packet) == 0, "a packet was refused");
    message_free(packet);
    void *message;
    while (frame_next(&stream->in,
                      to_coordinator ? &pb__report__descriptor : &pb__order__descriptor,
                      &message) > 0) {
        if (to_coordinator) {
            if (node->number == NO_INDEX)
                node->number = coordinator_add_member(world.coordinator, "node", node);
            coordinator_receive(world.coordinator, node->number, message);
        } else {
            member_receive(&node->member, message);
            message_free(message);
        }
    }
}

static void deliver_any_packet(void) {
    size_t index = draw(world.packets.count);
    struct packet_in_flight flight = world.packets.at[index];
    world.packets.at[index] = world.packets.at[--world.packets.count];
    if (is_reachable(flight.node))
        deliver(flight.node, flight.to_coordinator, buffer_span(&flight.bytes));
    buffer_free(&flight.bytes);
}

static void notice_loss_at_times(struct node *node) {
    static const struct error cause = {-ECONNRESET, "a node is lost"};
    if (!node->lost && node->number != NO_INDEX && !world.nodes[0].dead && draw(8) == 0) {
        node->lost = true;
        coordinator_lose(world.coordinator, node->number, &cause);
    }
    if (!node->dead && !node->member.coordinator_lost && draw(8) == 0)
        member_lose_coordinator(&node->member, true, &cause);
}

void network_sweep(void) {
    for (uint32_t i = 0; i < world.node_count; i++) {
        struct node *node = &world.nodes[i];
        if (is_reachable(node)) {
            send_packet(node, true);
            send_packet(node, false);
        } else {
            notice_loss_at_times(node);
        }
    }
    /* Some packets stay on their way for many sweeps. */
    for (size_t count = divide_up(world.packets.count * 2, 3); count; count--)
        deliver_any_packet();
}

bool network_is_quiet(void) {
    for (uint32_t i = 0; i < world.node_count; i++) {
        const struct node *node = &world.nodes[i];
        if (is_reachable(node) && (message_stream_has_unsent(&node->own_end) ||
                                   message_stream_has_unsent(&node->coordinator_end)))
            return false;
    }
    return true;
}

void network_clear(void) {
    for (uint32_t i = 0; i < world.node_count; i++) {
        message_stream_free(&world.nodes[i].own_end);
        message_stream_free(&world.nodes[i].coordinator_end);
    }
    for (size_t i = 0; i < world.packets.count; i++)
        buffer_free(&world.packets.at[i].bytes);
    vec_free(&world.packets);
}
