#include "tests/unit/simulation.h"

#include "common/tensor/layout_wire.h"
#include "dcp.h"

struct flight {
    struct node *node;
    bool upward;
    struct buffer parcel;
};

struct world world;

bool goes_wrong(void) {
    return world.trouble && draw(world.trouble) == 0;
}

static uint64_t host_now(void *context) {
    (void)context;
    return world.now;
}

static void host_send(void *context, void *node, const Pb__Order *order) {
    (void)context;
    if (wire_put(&((struct node *)node)->coordinators, order, &err) < 0)
        ck_abort();
}

static void host_submit(void *context, struct work *work) {
    (void)context;
    ck_assert(vec_push(&world.works, work));
}

static const char *host_locate(void *context, void *node) {
    (void)context;
    (void)node;
    return "";
}

void node_report(struct node *node, Pb__Report__Kind kind, uint64_t sequence, Pb__Report *message) {
    Pb__Report plain = PB__REPORT__INIT;
    message = message ? message : &plain;
    message->kind = kind;
    message->sequence = sequence;
    if (wire_put(&node->own, message, &err) < 0)
        ck_abort();
}

void node_join(struct node *node, uint64_t sequence, Pb__RootJoin *root) {
    Pb__Report message = PB__REPORT__INIT;
    struct buffer packed = {0};
    if (!node->layout || draw(4) == 0) {
        struct layout layout = {0};
        uint32_t leaf = add_leaf(&layout, "w", DCP_INT8, 1, (uint64_t[]){world.count});
        MUST(layout_add_shard(&layout, leaf, 0, (uint64_t[]){node->rank}, (uint64_t[]){1}, &err));
        layout_pack(&layout, &packed);
        struct rank_layout rank = {node->rank, NULL};
        MUST(shared_layout_unpack(buffer_span(&packed), &rank.layout, &err));
        node_layout_free(node->layout);
        MUST(node_layout_build(&rank, 1, &node->layout, &err));
        buffer_truncate(&packed, 0);
        layout_pack(&node->layout->merged, &packed);
        shared_layout_unref(rank.layout);
        layout_free(&layout);
    }
    message.root = root;
    message.layout = to_binary(buffer_span(&packed));
    node_report(node, PB__REPORT__KIND__JOINED, sequence, &message);
    buffer_free(&packed);
}

void node_finish(struct node *node, uint64_t sequence) {
    struct shard_file *file = node->plan->ranks[0].files.files.at;
    Pb__WrittenFiles files = {PROTOBUF_C_MESSAGE_INIT(&pb__written_files__descriptor),
                              1,
                              &node->rank,
                              1,
                              &file->slot,
                              1,
                              &file->size,
                              1,
                              &file->header.count,
                              1,
                              (uint32_t[]){0}};
    Pb__Report message = PB__REPORT__INIT;
    message.files = &files;
    node_report(node, PB__REPORT__KIND__FINISHED, sequence, &message);
}

static void obey(struct node *node, const Pb__Order *order) {
    if (order->plan) {
        node_plan_unref(node->plan);
        MUST(node_plan_build(node->layout, order->plan, &node->plan, &err));
    }
    if (order->kind == PB__ORDER__KIND__COMPLETE)
        node->complete = true;
    else if (order->kind == PB__ORDER__KIND__BROKEN)
        node->broken_from = order->sequence;
    else
        world.behaviour->obey(node, order);
}

static void launch(struct node *node, bool upward) {
    Dcpd__Parcel parcel = DCPD__PARCEL__INIT;
    wire_fill(upward ? &node->own : &node->coordinators, &parcel, true);
    /* Any stretch will do, so messages are cut anywhere. */
    if (parcel.bytes.len && draw(3) == 0)
        parcel.bytes.len = 1 + draw(parcel.bytes.len);
    for (uint64_t copies = draw(3); copies; copies--) {
        struct flight flight = {node, upward, {0}};
        message_pack(&parcel, &flight.parcel);
        if (!vec_push(&world.flights, flight))
            ck_abort();
    }
}

static void land(void) {
    size_t index = draw(world.flights.count);
    struct flight flight = world.flights.at[index];
    world.flights.at[index] = world.flights.at[--world.flights.count];
    struct node *node = flight.node;
    struct wire *wire = flight.upward ? &node->coordinators : &node->own;
    Dcpd__Parcel *parcel = message_unpack(&dcpd__parcel__descriptor, buffer_span(&flight.parcel));
    if (wire_take(wire, parcel) < 0)
        ck_abort_msg("a parcel was refused");
    void *message;
    while (frame_next(&wire->in, flight.upward ? &pb__report__descriptor : &pb__order__descriptor,
                      &message) > 0) {
        if (flight.upward) {
            if (node->member == NO_INDEX)
                node->member = coordinator_add_member(world.coordinator, "node", node);
            coordinator_report(world.coordinator, node->member, message);
        } else {
            obey(node, message);
            message_free(message);
        }
    }
    message_free(parcel);
    buffer_free(&flight.parcel);
}

static void do_work(void) {
    struct work *work = world.works.at[--world.works.count];
    work->run(work);
    work->done(work);
}

void world_sweep(void) {
    for (uint32_t i = 0; i < world.count; i++) {
        struct node *node = &world.nodes[i];
        if (node->dead && !node->lost && draw(4) == 0) {
            node->lost = true;
            coordinator_lose(world.coordinator, node->member, &(struct error){-EIO, "lost"});
        }
        if (!node->dead)
            world.behaviour->action(node);
        if (!node->dead) {
            launch(node, true);
            launch(node, false);
        }
    }
    /* Some parcels stay in the air for many sweeps. */
    for (size_t count = world.flights.count * 2 / 3; count; count--)
        land();
    if (world.works.count && draw(3) == 0)
        do_work();
    world.now += 10;
    coordinator_tick(world.coordinator);
}

void world_begin(uint32_t count, unsigned trouble, const struct behaviour *behaviour) {
    world = (struct world){.behaviour = behaviour,
                           .host = {host_now, host_send, host_submit, behaviour->destination,
                                    behaviour->keep, host_locate},
                           .nodes = new_array(count, sizeof *world.nodes),
                           .count = count,
                           .trouble = trouble};
    world.coordinator = coordinator_new(&world.host, NULL, 1, count, TIMEOUT_MS);
    for (uint32_t rank = 0; rank < count; rank++) {
        struct node *node = &world.nodes[rank];
        *node = (struct node){.rank = rank, .member = NO_INDEX, .broken_from = UINT64_MAX};
        Pb__Report message = PB__REPORT__INIT;
        message.ranks = &node->rank;
        message.n_ranks = 1;
        node_report(node, PB__REPORT__KIND__SEATED, 0, &message);
    }
}

void world_end(void) {
    while (world.works.count)
        do_work();
    coordinator_free(world.coordinator);
    for (uint32_t i = 0; i < world.count; i++) {
        wire_free(&world.nodes[i].own);
        wire_free(&world.nodes[i].coordinators);
        node_layout_free(world.nodes[i].layout);
        node_plan_unref(world.nodes[i].plan);
    }
    for (size_t i = 0; i < world.flights.count; i++)
        buffer_free(&world.flights.at[i].parcel);
    vec_free(&world.flights);
    vec_free(&world.works);
    free(world.nodes);
}
