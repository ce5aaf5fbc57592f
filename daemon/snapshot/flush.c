#include "daemon/snapshot/flush.h"

#include <inttypes.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/format/root_names.h"
#include "common/repo/checkpoint.h"
#include "daemon/snapshot/client.h"

enum {
    FAN_OUT = 64,
    /* Each further try leaves out the nodes that were lost during the try before. */
    TRIES = 3,
};

struct peer {
    struct task task;
    struct snapshot_client client;
    bool due, gone;
    Pb__SnapshotRequest request;
    Pb__WriteBuffers write;
    struct step_id step;
    vec_u32 ranks;
    Pb__SnapshotReply *reply;
    struct error error;
    uint64_t written;
};

struct leader {
    struct flush *flush;
    const struct root *root;
    struct peer *peers;
    size_t count;
    bool lost_a_peer;
};

static void request_peer(struct task *task) {
    struct peer *peer = CONTAINER_OF(task, struct peer, task);
    message_free(peer->reply);
    peer->reply = NULL;
    snapshot_client_request(&peer->client, peer->request, peer->step, &peer->reply, &peer->error);
}

/* Sends each peer that is due its request. Afterwards each of them has a reply or an error. */
static void request_due_peers(const struct leader *leader) {
    struct pool *pool = leader->count > 1 ? pool_new(FAN_OUT) : NULL;
    for (size_t i = 0; i < leader->count; i++) {
        struct peer *peer = &leader->peers[i];
        peer->task.run = request_peer;
        if (peer->due && pool)
            pool_submit(pool, &peer->task);
        else if (peer->due)
            request_peer(&peer->task);
    }
    pool_free(pool);
}

static void request_all_peers(const struct leader *leader, Pb__SnapshotRequest request,
                              struct step_id step) {
    for (size_t i = 0; i < leader->count; i++) {
        struct peer *peer = &leader->peers[i];
        peer->request = request;
        peer->step = step;
        peer->due = !peer->gone;
    }
    request_due_peers(leader);
}

/* Finds the complete snapshots. Returns 1 if any node holds a snapshot, even an incomplete one, 0
 * if none does, or an error. */
static int find_complete(const struct leader *leader, vec_complete_snapshots *complete,
                         struct error *err) {
    request_all_peers(leader, SNAPSHOT_REQUEST(LIST, list, EMPTY_BODY), NO_STEP);
    const struct peer *own = &leader->peers[leader->flush->servers->own];
    if (!own->reply)
        return error_copy(err, &own->error);
    Pb__Inventory **inventories = new_array(leader->count, sizeof *inventories);
    int held = 0;
    for (size_t i = 0; inventories && i < leader->count; i++) {
        struct peer *peer = &leader->peers[i];
        peer->gone |= !peer->reply;
        inventories[i] = peer->gone ? NULL : peer->reply->inventory;
        held |= inventories[i] && inventories[i]->n_snapshots;
    }
    bool ok = inventories && inventory_find_complete(complete, inventories, leader->count);
    free(inventories);
    return ok ? held : error_memory(err);
}

static bool assign(const struct leader *leader, const struct complete_snapshot *snapshot,
                   const struct checkpoint_id *tag) {
    for (size_t i = 0; i < leader->count; i++)
        leader->peers[i].ranks.count = leader->peers[i].written = 0;
    for (uint32_t rank = 0; rank < snapshot->world_size; rank++)
        if (!vec_push(&leader->peers[snapshot->holders[rank]].ranks, rank))
            return false;
    for (size_t i = 0; i < leader->count; i++) {
        struct peer *peer = &leader->peers[i];
        pb__write_buffers__init(&peer->write);
        peer->request = SNAPSHOT_REQUEST(WRITE, write, &peer->write);
        peer->write.ranks = peer->ranks.at;
        peer->write.n_ranks = peer->ranks.count;
        peer->write.tag = to_binary(checkpoint_id_span(tag));
        peer->step = snapshot->step;
        peer->due = peer->ranks.count;
    }
    return true;
}

static bool is_loss(int code) {
    return code == -ECONNRESET || code == -ECONNREFUSED || code == -ECONNABORTED ||
           code == -ETIMEDOUT || code == -EHOSTUNREACH || code == -EBADMSG;
}

/* Polls the writers until they have finished. After a failure it still waits for the other writers,
 * so that no file appears after the cleanup. */
static int await_writers(struct leader *leader, struct error *err) {
    uint64_t start = now_ms(), progress_ms = start;
    uint64_t timeout_ms = leader->flush->cache->owner.timeout_ms;
    int r = 0;
    for (bool waiting = true; waiting;) {
        request_due_peers(leader);
        waiting = false;
        for (size_t i = 0; i < leader->count; i++) {
            struct peer *peer = &leader->peers[i];
            if (!peer->due)
                continue;
            if (!peer->reply) {
                r = error_copy(err, &peer->error);
                leader->lost_a_peer |= peer->gone = is_loss(r);
            } else if (peer->reply->progress->written != peer->written) {
                peer->written = peer->reply->progress->written;
                progress_ms = now_ms();
            }
            waiting |= peer->due = peer->reply && !peer->reply->progress->finished;
        }
        if (waiting && now_ms() - progress_ms >= timeout_ms)
            return error_set(err, -ETIMEDOUT, "storage made no progress for %s; check it",
                             show_duration(timeout_ms).text);
        if (waiting)
            usleep(1000 * (useconds_t)MIN(1 + (now_ms() - start) / 50, 250));
    }
    return r;
}

static int publish(const struct leader *leader, const struct complete_snapshot *snapshot,
                   struct commit *commit, struct error *err) {
    struct snapshot_client *holder = &leader->peers[snapshot->holders[snapshot->world_size]].client;
    Pb__SnapshotReply *reply = NULL;
    const Pb__SnapshotBuffer *record = NULL;
    int r = snapshot_client_describe(holder, snapshot->step, snapshot->world_size, &reply, &record,
                                     err);
    size_t size = r == 0 && record->n_sizes ? record->sizes[0] : 0;
    message_free(reply);
    uint8_t *bytes = r < 0 ? NULL : new_array(size, 1);
    if (r == 0)
        r = bytes ? snapshot_client_read(holder, snapshot->step, snapshot->world_size, 0, bytes,
                                         size, err)
                  : error_memory(err);
    if (r == 0)
        r = checkpoint_commit_snapshot(commit, (struct span){bytes, size}, err);
    free(bytes);
    return r;
}

static int write_and_commit(struct leader *leader, const struct complete_snapshot *snapshot,
                            struct error *err) {
    struct store *root = leader->root->store, *folder = NULL;
    struct checkpoint_id tag = {leader->flush->cache->node->id, random_u64()};
    struct commit *commit = NULL;
    int r = root_open_step(root, snapshot->step.step, FOLDER_CREATE, &folder, err);
    if (r < 0)
        return r;
    r = commit_begin(folder, &checkpoint_format, tag, leader->flush->lease, &commit, err);
    if (r == 0)
        r = assign(leader, snapshot, &tag) ? await_writers(leader, err) : error_memory(err);
    if (r == 0)
        r = publish(leader, snapshot, commit, err);
    commit_free(commit);
    if (r < 0) {
        commit_cancel(folder, &checkpoint_format, tag, NULL);
        root->ops->remove_folder(root, step_name(snapshot->step.step).text);
        error_prefix(err, "writing step %" PRId64 " from memory", snapshot->step.step);
    }
    store_unref(folder);
    return r;
}

static int explain_incomplete(const struct leader *leader, struct error *err) {
    const struct peer *gone = NULL;
    for (size_t i = leader->count; i--;)
        gone = leader->peers[i].gone ? &leader->peers[i] : gone;
    if (gone)
        return error_set(err, -ENODATA, "no snapshot is complete without %s", gone->error.message);
    return error_set(
        err, -ENODATA,
        "no snapshot is complete, since a dcpd has lost or never got its share; see its log");
}

static int choose_and_write(struct leader *leader, const vec_complete_snapshots *complete,
                            const vec_steps *stored, struct error *err) {
    struct flush *flush = leader->flush;
    struct flush_choice choice =
        inventory_choose_flush(complete, flush->up_to, flush->root_id, stored);
    flush->outdated = choice.outdated >= 0;
    if (flush->outdated)
        return error_set(err, -ESTALE,
                         "step %" PRId64 " was not written: the root, or the checkpoint before "
                         "that step, has been deleted or replaced",
                         choice.outdated);
    if (choice.durable.step < 0)
        return explain_incomplete(leader, err);
    int r = choice.write ? write_and_commit(leader, choice.write, err) : 0;
    if (r < 0)
        return r;
    flush->written = choice.write;
    flush->durable = choice.durable;
    request_all_peers(leader, SNAPSHOT_REQUEST(MARK_DURABLE, mark_durable, EMPTY_BODY),
                      flush->durable);
    return 0;
}

static int try_once(struct leader *leader, struct error *err) {
    vec_complete_snapshots complete = {0};
    vec_steps stored = {0};
    int r = find_complete(leader, &complete, err);
    if (r > 0 && (r = root_scan(leader->root->store, &stored, err)) == 0)
        r = choose_and_write(leader, &complete, &stored, err);
    complete_snapshots_free(&complete);
    vec_free(&stored);
    return r;
}

int flush_run(struct flush *flush, struct error *err) {
    static const atomic_bool never;
    struct snapshot_cache *cache = flush->cache;
    if (!flush->servers)
        return error_memory(err);
    size_t count = flush->servers->n_ports;
    struct leader leader = {flush, &cache->root, new_array(count, sizeof *leader.peers), count,
                            false};
    if (!leader.peers)
        return error_memory(err);
    for (uint32_t i = 0; i < count; i++)
        leader.peers[i].client =
            snapshot_client_make(cache, flush->servers, i, cache->owner.silence_ms, &never);
    struct error failure;
    int r = try_once(&leader, &failure);
    for (int tries = 1; r < 0 && leader.lost_a_peer && tries < TRIES; tries++) {
        leader.lost_a_peer = false;
        struct error later;
        if (try_once(&leader, &later) == 0 && flush->written)
            r = 0;
    }
    if (r < 0)
        *err = failure;
    for (size_t i = 0; i < count; i++) {
        snapshot_client_close(&leader.peers[i].client);
        message_free(leader.peers[i].reply);
        vec_free(&leader.peers[i].ranks);
    }
    free(leader.peers);
    return r;
}
