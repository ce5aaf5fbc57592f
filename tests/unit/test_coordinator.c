/* The real coordinator, wires and node plans, between simulated members and a network that loses,
 * repeats and reorders parcels. */
#include "common/state/layout_wire.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/coordinator/round.h"
#include "daemon/member/node_plan.h"
#include "daemon/peer/wire.h"
#include "dcp.h"
#include "tests/unit/support.h"

enum {
    ROUNDS = 4,
    TIMEOUT_MS = 20000
};

struct stage {
    bool joined, planned, ready, written, staged, aborted, stopped, ended, failed;
};

struct node {
    uint32_t rank, member; /* one rank a node */
    struct wire own, coordinators;
    bool complete, dead, lost;
    uint64_t broken_from;
    struct node_layout *layout;
    struct node_plan *plan;
    struct stage stages[ROUNDS];
};

struct flight {
    struct node *node;
    bool upward;
    struct buffer parcel;
};

static struct {
    struct coordinator *coordinator;
    struct node *nodes;
    uint32_t count;
    uint64_t now;
    unsigned trouble; /* one step in this many goes wrong; 0 for never */
    VEC(struct flight) flights;
    VEC(struct work *) works;
    bool committed[ROUNDS];
} world;

static bool goes_wrong(void) {
    return world.trouble && draw(world.trouble) == 0;
}

/* Storage that keeps nothing, and checks the moment of the commit. The folder's descriptor is the
 * round's sequence. */
static int on_rename(int folder, const char *from, const char *to) {
    (void)from;
    if (strcmp(to, "manifest.dcpd") != 0)
        return goes_wrong() ? -EIO : 0;
    for (uint32_t i = 0; i < world.count; i++)
        if (!world.nodes[i].stages[folder].written)
            ck_abort_msg("a commit without the files of node %u", i);
    ck_assert(!world.committed[folder]);
    world.committed[folder] = true;
    return 0;
}

static int on_open(int folder, const char *name, unsigned flags, mode_t mode) {
    return name && flags && mode ? folder : -ENOENT;
}

static ssize_t on_write(int file, const void *data, size_t size, uint64_t offset) {
    return file >= 0 && data && !offset ? (ssize_t)size : -EIO;
}

static int on_descriptor(int descriptor) {
    return descriptor < 0 ? -EBADF : 0;
}

static int on_remove(int folder, const char *name) {
    return name ? on_descriptor(folder) : -ENOENT;
}

static int on_list(int folder, struct blobs *names) {
    return names ? on_descriptor(folder) : -EINVAL;
}

static int on_sync_folder(int folder, unsigned levels) {
    return levels > 1 ? -EINVAL : on_descriptor(folder);
}

static int host_destination(void *context, uint64_t sequence, struct destination *out,
                            struct error *error) {
    static const struct storage storage = {.open = on_open,
                                           .write = on_write,
                                           .sync = on_descriptor,
                                           .close = on_descriptor,
                                           .rename = on_rename,
                                           .remove = on_remove,
                                           .list = on_list,
                                           .sync_folder = on_sync_folder,
                                           .lock = on_descriptor};
    (void)context;
    (void)error;
    *out = (struct destination){{&storage, (int)sequence, strdup("folder"), NULL}, 0600, 0, NULL};
    return 0;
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

static void report(struct node *node, Pb__Report__Kind kind, uint64_t sequence,
                   Pb__Report *message) {
    Pb__Report plain = PB__REPORT__INIT;
    message = message ? message : &plain;
    message->kind = kind;
    message->sequence = sequence;
    if (wire_put(&node->own, message, &err) < 0)
        ck_abort();
}

static void join(struct node *node, uint64_t sequence) {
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
    message.layout = to_binary(buffer_span(&packed));
    report(node, PB__REPORT__KIND__JOINED, sequence, &message);
    buffer_free(&packed);
}

static void finish(struct node *node, uint64_t sequence) {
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
    report(node, PB__REPORT__KIND__FINISHED, sequence, &message);
}

/* Does the next thing that a member would in this round. */
static void act(struct node *node, uint64_t sequence) {
    struct stage *stage = &node->stages[sequence];
    bool called = sequence == 0 || stage[-1].staged || stage[-1].ended;
    if (stage->aborted && !stage->stopped) {
        stage->stopped = true;
        stage->written = false;
        report(node, PB__REPORT__KIND__STOPPED, sequence, NULL);
    } else if (!called || stage->failed || stage->ended || stage->written) {
        return;
    } else if (sequence >= node->broken_from || goes_wrong()) {
        stage->failed = true;
        report(node, PB__REPORT__KIND__FAILED, sequence, NULL);
    } else if (!stage->joined && node->complete) {
        stage->joined = true;
        join(node, sequence);
    } else if (stage->planned && !stage->ready) {
        stage->ready = true;
        report(node, PB__REPORT__KIND__READY, sequence, NULL);
    } else if (stage->ready) {
        stage->written = true;
        finish(node, sequence);
    }
}

static void obey(struct node *node, const Pb__Order *order) {
    struct stage *stage = &node->stages[MIN(order->sequence, ROUNDS - 1)];
    if (order->plan) {
        node_plan_unref(node->plan);
        MUST(node_plan_build(node->layout, order->plan, &node->plan, &err));
    }
    if (order->kind == PB__ORDER__KIND__COMPLETE) {
        node->complete = true;
    } else if (order->kind == PB__ORDER__KIND__BROKEN) {
        node->broken_from = order->sequence;
    } else if (order->kind == PB__ORDER__KIND__PLAN) {
        stage->planned = true;
    } else if (order->kind == PB__ORDER__KIND__ALL_READY) {
        stage->staged = true;
        for (uint32_t i = 0; i < world.count; i++)
            if (!world.nodes[i].stages[order->sequence].ready)
                ck_abort_msg("staged without node %u", i);
    } else {
        stage->failed = stage->aborted = order->failure;
        stage->ended = order->kind == PB__ORDER__KIND__END;
    }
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

static bool sweep(void) {
    bool over = true;
    for (uint32_t i = 0; i < world.count; i++) {
        struct node *node = &world.nodes[i];
        if (node->dead && !node->lost && draw(4) == 0) {
            node->lost = true;
            coordinator_lose(world.coordinator, node->member, &(struct error){-EIO, "lost"});
        }
        node->dead |= node->member != NO_INDEX && goes_wrong() && draw(30) == 0;
        if (node->dead)
            continue;
        act(node, draw(ROUNDS));
        launch(node, true);
        launch(node, false);
        for (int round = 0; round < ROUNDS; round++)
            over &= node->stages[round].ended;
    }
    /* Some parcels stay in the air for many sweeps. */
    for (size_t count = world.flights.count * 2 / 3; count; count--)
        land();
    if (world.works.count && draw(3) == 0) {
        struct work *work = world.works.at[--world.works.count];
        work->run(work);
        work->done(work);
    }
    world.now += 10;
    coordinator_tick(world.coordinator);
    return over && !world.works.count;
}

/* Returns how many rounds were committed. */
static int simulate(uint32_t count, unsigned trouble) {
    static const struct coordinator_host host = {host_now,         host_send, host_submit,
                                                 host_destination, NULL,      NULL};
    memset(&world, 0, sizeof world);
    world.count = count;
    world.trouble = trouble;
    world.coordinator = coordinator_new(&host, NULL, 1, count, TIMEOUT_MS);
    world.nodes = new_array(count, sizeof *world.nodes);
    for (uint32_t rank = 0; rank < count; rank++) {
        struct node *node = &world.nodes[rank];
        *node = (struct node){.rank = rank, .member = NO_INDEX, .broken_from = UINT64_MAX};
        Pb__Report message = PB__REPORT__INIT;
        message.ranks = &node->rank;
        message.n_ranks = 1;
        report(node, PB__REPORT__KIND__SEATED, 0, &message);
    }
    while (!sweep())
        if (world.now > (uint64_t)3 * ROUNDS * TIMEOUT_MS)
            ck_abort_msg("the job hangs");

    int committed = 0;
    for (int round = 0; round < ROUNDS; round++) {
        committed += world.committed[round];
        for (uint32_t i = 0; i < count; i++)
            if (!world.nodes[i].dead &&
                world.nodes[i].stages[round].failed == world.committed[round])
                ck_abort_msg("node %u has the wrong outcome of round %d", i, round);
    }
    coordinator_free(world.coordinator);
    for (uint32_t i = 0; i < count; i++) {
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
    return committed;
}

START_TEST(a_bad_network_alone_fails_nothing) {
    seed(_i);
    ck_assert_int_eq(simulate(_i ? 1 + (uint32_t)draw(8) : 1000, 0), ROUNDS);
}
END_TEST

START_TEST(faults_give_one_outcome_and_never_a_partial_commit) {
    enum {
        JOBS = 100
    };
    seed(_i);
    int committed = 0;
    for (int job = 0; job < JOBS; job++)
        committed += simulate(1 + (uint32_t)draw(6), 10 + (unsigned)draw(100));
    ck_assert(committed > JOBS / 2 && committed < JOBS * ROUNDS - JOBS / 2);
}
END_TEST

START_TEST(a_round_takes_events_in_any_order_and_any_number) {
    seed(_i);
    for (int trial = 0; trial < 2000; trial++) {
        struct round round;
        uint32_t members = 1 + (uint32_t)draw(3), finished = 0;
        ck_assert(round_init(&round, draw(2), members, 1000, 0));
        unsigned taken = 0;
        for (uint64_t now = 0; round.phase != ROUND_OVER; now++) {
            struct round_event event = {(enum round_event_kind)draw(EVENT_TICK + 1),
                                        (uint32_t)draw(members), now};
            bool fault = event.kind == EVENT_LOST || event.kind == EVENT_FAILED ||
                         event.kind == EVENT_COMMIT_FAILED;
            if (fault && draw(50))
                continue;
            finished |= (uint32_t)(event.kind == EVENT_FINISHED) << event.member;
            unsigned actions = round_step(&round, &event);
            bool succeeds =
                (actions & ACTION_COMMIT) || ((actions & ACTION_SEND_END) && !round.failed);
            if ((actions & taken) || now > 100000 ||
                (succeeds && (round.failed || finished != (1u << members) - 1)))
                ck_abort_msg("trial %d: actions %#x after %#x", trial, actions, taken);
            taken |= actions;
        }
        ck_assert_int_eq(round.failed, !!(taken & ACTION_SEND_ABORT));
        round_free(&round);
    }
}
END_TEST

SUITE("coordinator", {&a_bad_network_alone_fails_nothing, 10},
      {&faults_give_one_outcome_and_never_a_partial_commit, 5},
      {&a_round_takes_events_in_any_order_and_any_number, 1})
