/* What must hold at every moment, judged by what the buffers and storage really hold. */
#include <stdio.h>

#include "tests/simulation/simulation.h"

/* The checks of each moment take too long for larger jobs. */
enum {
    CHECKED_NODES_MAX = 8
};

void promise(bool condition, const char *what) {
    if (!condition && !*world.violation)
        snprintf(world.violation, sizeof world.violation, "%s", what);
}

bool same_content(struct content a, struct content b) {
    return a.attempt == b.attempt && a.step == b.step;
}

struct content content_of(struct step_id step, const uint32_t *holders, size_t count) {
    struct content first = {0, -1};
    for (uint32_t rank = 0; rank < count; rank++) {
        const struct node *holder = &world.nodes[holders[rank]];
        const struct snapshot *snapshot = snapshots_find(&holder->machine->cache, step.id);
        const struct snapshot_buffer *buffer =
            snapshot ? snapshot_find_buffer(snapshot, rank) : NULL;
        promise(buffer || holder->dead, "a chosen snapshot has lost a buffer");
        if (!buffer)
            return (struct content){0, -1};
        first = rank ? first : buffer->staging->content;
        promise(same_content(buffer->staging->content, first) && first.step == step.step,
                "a snapshot mixes steps or attempts");
    }
    return first;
}

int64_t newest_durable(void) {
    return world.storage.count ? vec_last(&world.storage)->content.step : -1;
}

static bool some_node_has(const struct snapshot *like, uint32_t rank, const struct node *without) {
    for (uint32_t i = 0; i < world.node_count; i++) {
        const struct node *node = &world.nodes[i];
        const struct snapshot *snapshot = snapshots_find(&node->machine->cache, like->step.id);
        if (snapshot && snapshot_find_buffer(snapshot, rank) && !(without && node == without))
            return true;
    }
    return false;
}

int64_t newest_recoverable(const struct node *without) {
    int64_t newest = newest_durable();
    for (uint32_t i = 0; i < world.node_count; i++) {
        const struct snapshot *snapshot;
        TAILQ_FOREACH(snapshot, &world.nodes[i].machine->cache.snapshots, link) {
            bool whole = snapshot->step.step > newest && snapshot_has_manifest(snapshot) &&
                         snapshot->lineage.root == world.root_id;
            for (uint32_t rank = 0; whole && rank <= snapshot->world_size; rank++)
                whole = some_node_has(snapshot, rank, without);
            newest = whole ? snapshot->step.step : newest;
        }
    }
    return newest;
}

/* An earlier attempt's replicas give way once new ones have failed for lack of room. */
static int64_t replicated_step(void) {
    return MAX(world.replicated, world.replication_failed ? -1 : world.inherited_replicated);
}

void check_steps_survive(void) {
    if (world.node_count > CHECKED_NODES_MAX)
        return;
    if (world.machine_lost) {
        promise(newest_recoverable(NULL) >= replicated_step(), "the replicated step is lost");
        return;
    }
    promise(newest_recoverable(NULL) >= world.complete, "a complete snapshot is lost");
    for (uint32_t i = 0; i < world.node_count; i++)
        promise(newest_recoverable(&world.nodes[i]) >= replicated_step(),
                "the loss of one node would cost the replicated step");
}

void check_attempt_ended_well(void) {
    promise(world.flush_failed ||
                newest_durable() >= (world.machine_lost ? world.replicated : world.complete),
            "the last step has not been flushed");
}
