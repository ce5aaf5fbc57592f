/* Saves to storage in the simulation. */
#include <limits.h>

#include "common/repo/checkpoint.h"
#include "common/store/posix.h"
#include "daemon/coordinator/round.h"
#include "tests/unit/simulation.h"

enum {
    ROUNDS = 4,
    MAX_NODES = 1000
};

struct stage {
    bool joined, planned, ready, written, staged, aborted, stopped, ended, failed;
};

static struct stage stages[MAX_NODES][ROUNDS];
static bool committed[ROUNDS];

/* A file system that keeps nothing, and checks the moment of the commit. A folder is no descriptor,
 * but -2 less its round's sequence. */
static int on_rename(int folder, const char *from, const char *to) {
    (void)from;
    int sequence = -2 - folder;
    if (strcmp(to, "manifest.dcpd") != 0)
        return 0;
    if (goes_wrong())
        return -EIO;
    for (uint32_t i = 0; i < world.count; i++)
        if (!stages[i][sequence].written)
            ck_abort_msg("a commit without the files of node %u", i);
    ck_assert(!committed[sequence]);
    committed[sequence] = true;
    return 0;
}

/* No real descriptor has the number that it gives. */
static int on_open(int folder, const char *name, unsigned flags, mode_t mode) {
    return folder && name && flags & OPEN_CREATE && mode ? INT_MAX : -ENOENT;
}

static ssize_t on_write(int file, const void *data, size_t size, uint64_t offset) {
    return file >= 0 && data && !offset ? (ssize_t)size : -EIO;
}

static int on_file(int file) {
    return file == INT_MAX ? 0 : -EBADF;
}

static int on_remove(int folder, const char *name) {
    return folder && name ? 0 : -ENOENT;
}

static void on_refresh(int folder, const char *name) {
    ck_assert(folder && name);
}

static int on_list(int folder, struct blobs *names) {
    return folder && names ? 0 : -EINVAL;
}

static int on_sync_folder(int folder, unsigned levels) {
    return folder && levels <= 1 ? 0 : -EINVAL;
}

static int host_destination(void *context, uint64_t sequence, struct destination *out,
                            struct error *error) {
    static const struct file_system calls = {.open = on_open,
                                             .write = on_write,
                                             .sync = on_file,
                                             .close = on_file,
                                             .rename = on_rename,
                                             .remove = on_remove,
                                             .refresh = on_refresh,
                                             .list = on_list,
                                             .sync_folder = on_sync_folder};
    (void)context;
    *out =
        (struct destination){.store = posix_store_new(-2 - (int)sequence, "folder",
                                                      (struct posix_options){0600, false, &calls})};
    return commit_begin(out->store, &checkpoint_format, (struct checkpoint_id){1, sequence}, NULL,
                        &out->commit, error);
}

/* Does the next thing that a member would in one of the rounds. */
static void action(struct node *node) {
    if ((node->dead = node->member != NO_INDEX && goes_wrong() && draw(30) == 0))
        return;
    uint64_t sequence = draw(ROUNDS);
    struct stage *stage = &stages[node->rank][sequence];
    bool called = sequence == 0 || stage[-1].staged || stage[-1].ended;
    if (stage->aborted && !stage->stopped) {
        stage->stopped = true;
        stage->written = false;
        node_report(node, PB__REPORT__KIND__STOPPED, sequence, NULL);
    } else if (!called || stage->failed || stage->ended || stage->written) {
        return;
    } else if (sequence >= node->broken_from || goes_wrong()) {
        stage->failed = true;
        node_report(node, PB__REPORT__KIND__FAILED, sequence, NULL);
    } else if (!stage->joined && node->complete) {
        stage->joined = true;
        node_join(node, sequence, NULL);
    } else if (stage->planned && !stage->ready) {
        stage->ready = true;
        node_report(node, PB__REPORT__KIND__READY, sequence, NULL);
    } else if (stage->ready) {
        stage->written = true;
        node_finish(node, sequence);
    }
}

static void obey(struct node *node, const Pb__Order *order) {
    struct stage *stage = &stages[node->rank][MIN(order->sequence, ROUNDS - 1)];
    if (order->kind == PB__ORDER__KIND__PLAN) {
        stage->planned = true;
    } else if (order->kind == PB__ORDER__KIND__ALL_READY) {
        stage->staged = true;
        for (uint32_t i = 0; i < world.count; i++)
            if (!stages[i][order->sequence].ready)
                ck_abort_msg("staged without node %u", i);
    } else {
        stage->failed = stage->aborted = order->failure;
        stage->ended = order->kind == PB__ORDER__KIND__END;
    }
}

static bool is_over(void) {
    bool over = !world.works.count;
    for (uint32_t i = 0; i < world.count; i++)
        for (int round = 0; round < ROUNDS; round++)
            over &= world.nodes[i].dead || stages[i][round].ended;
    return over;
}

/* Returns how many rounds were committed. */
static int simulate(uint32_t count, unsigned trouble) {
    static const struct behaviour behaviour = {action, obey, host_destination, NULL};
    memset(stages, 0, sizeof stages);
    memset(committed, 0, sizeof committed);
    for (world_begin(count, trouble, &behaviour); !is_over(); world_sweep())
        if (world.now > (uint64_t)3 * ROUNDS * TIMEOUT_MS)
            ck_abort_msg("the job hangs");

    int commits = 0;
    for (int round = 0; round < ROUNDS; round++) {
        commits += committed[round];
        for (uint32_t i = 0; i < count; i++)
            if (!world.nodes[i].dead && stages[i][round].failed == committed[round])
                ck_abort_msg("node %u has the wrong outcome of round %d", i, round);
    }
    world_end();
    return commits;
}

START_TEST(a_bad_network_alone_fails_nothing) {
    seed(_i);
    ck_assert_int_eq(simulate(_i ? 1 + (uint32_t)draw(8) : MAX_NODES, 0), ROUNDS);
}
END_TEST

START_TEST(faults_give_one_outcome_and_never_a_partial_commit) {
    enum {
        JOBS = 100
    };
    seed(_i);
    int commits = 0;
    for (int job = 0; job < JOBS; job++)
        commits += simulate(1 + (uint32_t)draw(6), 10 + (unsigned)draw(100));
    ck_assert(commits > JOBS / 2 && commits < JOBS * ROUNDS - JOBS / 2);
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
