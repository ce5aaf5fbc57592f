/* The host of a machine's snapshot cache: its buffers, its replications and its flushes. */
#include "tests/simulation/simulation.h"

static struct machine *machine_of(const struct cache_policy *cache) {
    return CONTAINER_OF(cache, struct machine, cache);
}

void snapshot_add_content(struct snapshot *snapshot, uint32_t rank, bool replica,
                          struct content content) {
    Pb__SnapshotBuffer record = PB__SNAPSHOT_BUFFER__INIT;
    record.rank = rank;
    record.replica = replica;
    struct snapshot_buffer *buffer = malloc(sizeof *buffer);
    struct staging_buffer *staging = malloc(sizeof *staging);
    if (!buffer || !staging || !vec_push(&snapshot->buffers, buffer))
        abort();
    staging->content = content;
    *buffer = (struct snapshot_buffer){1, message_copy(&record), 0, staging};
}

static struct cache_activity activity(const struct cache_policy *cache) {
    const struct machine *machine = machine_of(cache);
    return (struct cache_activity){.maintaining = machine->flushing,
                                   .leased = world.lease_holder == machine,
                                   .awaited = machine->awaited};
}

static void snapshot_changed(struct cache_policy *cache, struct snapshot *snapshot) {
    promise(snapshots_find(cache, snapshot->step.id) == snapshot, "a dropped snapshot is changed");
}

static void free_snapshots(struct cache_policy *cache, struct snapshot_list *dropped) {
    (void)cache;
    struct snapshot *snapshot, *next;
    TAILQ_FOREACH_SAFE(snapshot, dropped, link, next) {
        for (size_t i = 0; i < snapshot->buffers.count; i++) {
            message_free(snapshot->buffers.at[i]->record);
            free(snapshot->buffers.at[i]->staging);
            free(snapshot->buffers.at[i]);
        }
        vec_free(&snapshot->buffers);
        free(snapshot);
    }
}

static void note_durable(struct cache_policy *cache, struct step_id durable) {
    struct machine *machine = machine_of(cache);
    promise(durable.step <= newest_durable(), "a step is called durable that storage lacks");
    if (durable.step >= machine->lineage.base.step)
        machine->lineage.base = durable;
}

static void note_replicated(struct cache_policy *cache) {
    world.replicated = MAX(world.replicated, cache->replicated.step);
}

static void set_servers(struct cache_policy *cache, const Pb__ServerList *servers) {
    promise(&world.nodes[servers->own].member == cache->member, "a node has another's position");
}

static void replicate(struct cache_policy *cache, struct step_id step, uint32_t count) {
    promise(count == 1, "the default is one replica");
    machine_of(cache)->replicating = step;
}

static void flush(struct cache_policy *cache, int64_t up_to) {
    struct machine *machine = machine_of(cache);
    if (!machine->flushing)
        machine->flush_up_to = up_to;
    machine->flushing = true;
}

static void renew_lease(struct cache_policy *cache) {
    (void)cache;
}

static bool release_lease(struct cache_policy *cache) {
    bool held = world.lease_holder == machine_of(cache);
    if (held)
        world.lease_holder = NULL;
    return held;
}

static void answer_client(struct machine *machine, const struct error *error) {
    promise(!machine->awaited || error->code || world.machine_lost ||
                newest_durable() >= machine->awaited_step,
            "a flush is reported done before its step is durable");
    machine->awaited = false;
}

static void flush_answered(struct cache_policy *cache, uint64_t number, const struct error *error) {
    struct machine *machine = machine_of(cache);
    if (machine->awaited_flush && machine->awaited_flush <= number)
        answer_client(machine, error);
}

static void detach(struct cache_policy *cache) {
    machine_of(cache)->awaited_flush = 0;
    machine_of(cache)->replicating = NO_STEP;
}

static void idle(struct cache_policy *cache, bool released) {
    (void)released;
    answer_client(machine_of(cache), &cache->flush_error);
}

const struct cache_host simulated_cache_host = {.now_ms = world_now_ms,
                                                .activity = activity,
                                                .snapshot_changed = snapshot_changed,
                                                .free_snapshots = free_snapshots,
                                                .note_durable = note_durable,
                                                .note_replicated = note_replicated,
                                                .set_servers = set_servers,
                                                .replicate = replicate,
                                                .flush = flush,
                                                .renew_lease = renew_lease,
                                                .release_lease = release_lease,
                                                .flush_answered = flush_answered,
                                                .detach = detach,
                                                .idle = idle};

/* Each node takes the buffers of the node before it. */
static void end_replication(struct node *node) {
    struct machine *machine = node->machine;
    const struct node *source = node == world.nodes ? &world.nodes[world.node_count - 1] : node - 1;
    struct snapshot *own = snapshots_find(&machine->cache, machine->replicating.id);
    const struct snapshot *theirs =
        snapshots_find(&source->machine->cache, machine->replicating.id);
    struct error error = {0};
    if (!own || !theirs || goes_wrong()) {
        error_format(&error, draw(2) ? -ENOSPC : -EIO, 0, "the replication has failed");
        world.replication_failed = true;
    } else {
        if (snapshot_has_manifest(theirs) && !snapshot_has_manifest(own))
            own->lineage = theirs->lineage;
        for (size_t i = 0; i < theirs->buffers.count; i++) {
            const struct snapshot_buffer *buffer = theirs->buffers.at[i];
            if (!buffer->record->replica && !snapshot_find_buffer(own, buffer->record->rank))
                snapshot_add_content(own, buffer->record->rank, true, buffer->staging->content);
        }
        snapshots_update(&machine->cache, own);
        world.counts.replications++;
    }
    cache_policy_replicated(&machine->cache, machine->replicating, &error);
    machine->replicating = NO_STEP;
}

static void find_complete(vec_complete_snapshots *complete) {
    Pb__Inventory *inventories = new_array(world.node_count, sizeof *inventories);
    Pb__Inventory **listed = new_array(world.node_count, sizeof *listed);
    for (uint32_t i = 0; i < world.node_count; i++)
        if (!snapshots_list(&world.nodes[i].machine->cache, listed[i] = &inventories[i]))
            ck_abort();
    ck_assert(inventory_find_complete(complete, listed, world.node_count));
    for (uint32_t i = 0; i < world.node_count; i++)
        inventory_clear(&inventories[i]);
    free(inventories);
    free(listed);
}

/* Returns the step that is durable afterwards, or NO_STEP with an error. */
static struct step_id write_snapshot(const struct machine *leader, struct error *error) {
    vec_complete_snapshots complete = {0};
    vec_steps stored = {0};
    find_complete(&complete);
    storage_list(&stored);
    struct flush_choice choice =
        inventory_choose_flush(&complete, leader->flush_up_to, world.root_id, &stored);
    if (choice.write && goes_wrong()) {
        world.flush_failed = true;
        choice.durable = NO_STEP;
    } else if (choice.write) {
        storage_commit(choice.durable, content_of(choice.durable, choice.write->holders,
                                                  choice.write->world_size + (size_t)1));
        ++*(leader->cache.member ? &world.counts.flushes : &world.counts.orphan_flushes);
    }
    if (choice.durable.step < 0)
        error_format(error, -ENODATA, 0, "no snapshot was written");
    for (uint32_t i = 0; choice.durable.step >= 0 && i < world.node_count; i++)
        if (!world.nodes[i].dead)
            snapshots_note_flushed(&world.nodes[i].machine->cache, choice.durable);
    complete_snapshots_free(&complete);
    vec_free(&stored);
    return choice.durable;
}

static void end_flush(struct machine *machine) {
    const struct snapshot *newest = snapshots_newest(&machine->cache);
    bool needless = (newest && newest->durable) ||
                    (!machine->cache.member && !cache_policy_has_unflushed(&machine->cache));
    if (!needless && !storage_take_lease(machine))
        return;
    struct error error = {0};
    struct step_id durable = needless ? NO_STEP : write_snapshot(machine, &error);
    machine->flushing = false;
    cache_policy_flush_ended(&machine->cache, durable, &error);
}

void machine_sweep(struct node *node) {
    struct machine *machine = node->machine;
    if (machine->replicating.step >= 0 && draw(20) == 0)
        end_replication(node);
    if (machine->flushing && draw(10) == 0)
        end_flush(machine);
    /* As `dcpctl flush` would. */
    if (machine->cache.member && !machine->awaited && draw(400) == 0) {
        const struct snapshot *newest = snapshots_newest(&machine->cache);
        machine->awaited = true;
        machine->awaited_step = newest ? MIN(world.complete, newest->step.step) : -1;
        machine->awaited_flush = cache_policy_request_flush(&machine->cache);
        cache_policy_advance(&machine->cache);
    }
    /* As a lack of memory for a save would. */
    if (machine->cache.member && node->trainers->next_call > CALL_ADOPT && draw(50) == 0)
        snapshots_evict(&machine->cache);
}
