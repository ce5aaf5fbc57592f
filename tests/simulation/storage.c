/* The root on storage, and the coordinator's host. */
#include "tests/simulation/simulation.h"

struct destination {
    uint64_t sequence;
};

void storage_commit(struct step_id name, struct content content) {
    promise(content.step == name.step, "a checkpoint holds another step than it is named after");
    size_t at = 0;
    while (at < world.storage.count && world.storage.at[at].name.step < name.step)
        at++;
    if (at == world.storage.count || world.storage.at[at].name.step != name.step) {
        ck_assert(vec_push(&world.storage, (struct stored_checkpoint){0}));
        memmove(&world.storage.at[at + 1], &world.storage.at[at],
                (world.storage.count - 1 - at) * sizeof *world.storage.at);
    }
    world.storage.at[at] = (struct stored_checkpoint){name, content};
}

void storage_list(vec_steps *steps) {
    for (size_t i = 0; i < world.storage.count; i++) {
        struct step_id name = world.storage.at[i].name;
        if (!vec_push(steps, (struct stored_step){name.step, STEP_NATIVE, name.id}))
            ck_abort();
    }
}

bool storage_take_lease(struct machine *machine) {
    if (!world.lease_holder)
        world.lease_holder = machine;
    return world.lease_holder == machine;
}

static bool make_key(uint8_t *key, size_t size) {
    memset(key, 1, size);
    return true;
}

static void submit(void *context, struct work *work) {
    (void)context;
    if (!vec_push(&world.works, work))
        ck_abort();
}

static const char *peer_host(void *node) {
    (void)node;
    return "";
}

static int keep_manifest(void *context, struct checkpoint_id id, struct span manifest,
                         struct error *error) {
    (void)context;
    const struct node *node = world.nodes;
    struct snapshot *snapshot = node->member.cache ? snapshots_find(node->member.cache, id) : NULL;
    if (!snapshot || !manifest.size)
        return error_set(error, -ECANCELED, "the coordinator's own node has left the round");
    snapshot_add_content(snapshot, snapshot->world_size, false,
                         (struct content){world.attempt, snapshot->step.step});
    snapshot->lineage = node->machine->lineage;
    return 0;
}

static int open_destination(void *context, uint64_t sequence, struct destination **out,
                            struct error *error) {
    (void)context;
    if (!(*out = malloc(sizeof **out)))
        return error_memory(error);
    (*out)->sequence = sequence;
    return 0;
}

static void close_destination(struct destination *destination) {
    free(destination);
}

static struct export_progress export_progress(const struct destination *destination) {
    (void)destination;
    return (struct export_progress){0};
}

static void do_nothing(struct destination *destination) {
    (void)destination;
}

static int identify(struct destination *destination, struct checkpoint_id *id,
                    struct error *error) {
    (void)destination;
    *id = world.resumed ? step_from_message(world.resumed->step).id : (struct checkpoint_id){0};
    return goes_wrong() ? error_set(error, -EIO, "storage has failed") : 0;
}

static int commit(struct destination *destination, struct checkpoint_contents contents,
                  struct error *error) {
    struct call_record *call = &world.calls[destination->sequence];
    /* A node that has lost its coordinator may have cancelled the commit. */
    if (world.nodes[0].dead || world.nodes[0].member.coordinator_lost || goes_wrong())
        return error_set(error, -EIO, "the commit has failed");
    promise(call->written_nodes == world.node_count, "a commit lacks the files of a node");
    promise(!call->committed && !call->failed, "a save is committed twice, or after it has failed");
    call->committed = true;
    world.counts.commits++;
    storage_commit((struct step_id){call->root.step, contents.manifest.id},
                   (struct content){world.attempt, call->root.step});
    return 0;
}

const struct coordinator_host simulated_coordinator_host = {.now_ms = world_now_ms,
                                                            .make_key = make_key,
                                                            .send = network_send_order,
                                                            .submit = submit,
                                                            .peer_host = peer_host,
                                                            .keep_manifest = keep_manifest,
                                                            .open_destination = open_destination,
                                                            .close_destination = close_destination,
                                                            .export_progress = export_progress,
                                                            .cancel_export = do_nothing,
                                                            .identify = identify,
                                                            .commit = commit,
                                                            .cancel_commit = do_nothing};
