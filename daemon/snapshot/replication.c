#include "daemon/snapshot/replication.h"

#include <unistd.h>

#include "common/base/machine.h"
#include "common/copy/mapping.h"
#include "daemon/core/member/snapshot_list.h"
#include "daemon/snapshot/buffers.h"
#include "daemon/snapshot/client.h"

/* Few enough bytes are received at a time that they are verified while in the CPU's cache. */
#define RECEIVE_SIZE BLOCK_SIZE_DEFAULT
#define POPULATE_AHEAD (4 * MIB)

/* The fetch of one buffer, on a connection of its own. */
struct fetch {
    struct work work;
    struct replication *replication;
    uint32_t from;
    Pb__SnapshotBuffer *record;
    struct snapshot_buffer
        *earlier; /* the same rank's of an earlier step, for its frozen files; or NULL */
    struct staging_buffer *staging;
    struct error error;
};

struct replication {
    struct snapshot_cache *cache;
    struct step_id step;
    Pb__ServerList *servers;
    uint32_t count;
    uint64_t rate, silence_ms, started_ms;
    atomic_bool cancelled;
    _Atomic uint64_t received;

    struct work work;
    VEC(Pb__SnapshotReply *) replies;
    VEC(struct fetch) fetches;
    struct staging_request memory;
    size_t running;
    struct error error;
    TAILQ_ENTRY(replication) link;
};

static struct snapshot_client client_for(struct replication *replication, uint32_t member) {
    return snapshot_client_make(replication->cache, replication->servers, member,
                                replication->silence_ms, &replication->cancelled);
}

static uint32_t source_of(const struct replication *replication, size_t index) {
    return (uint32_t)((replication->servers->own + replication->servers->n_ports - 1 - index) %
                      replication->servers->n_ports);
}

static void add_to_snapshot(struct replication *replication, struct snapshot *snapshot) {
    for (size_t i = 0; i < replication->replies.count; i++) {
        const Pb__Lineage *lineage = replication->replies.at[i]->inventory->snapshots[0]->lineage;
        struct lineage theirs = lineage_from_message(lineage);
        if (lineage && !snapshot_has_manifest(snapshot)) {
            snapshot->lineage.root = theirs.root;
            if (theirs.base.step > snapshot->lineage.base.step)
                snapshot->lineage.base = theirs.base;
        }
    }
    for (size_t i = 0; i < replication->fetches.count; i++) {
        struct fetch *fetch = &replication->fetches.at[i];
        fetch->record->replica = true;
        if (!snapshot_add_buffer(snapshot, snapshot_buffer_new(fetch->record, fetch->staging)))
            (void)error_memory(&replication->error);
        fetch->staging = NULL;
    }
    snapshots_update(&replication->cache->policy, snapshot);
    replication->cache->counters.bytes_replicated += replication->received;
    replication->cache->node->metrics.bytes_replicated += replication->received;
    replication->cache->counters.replication_ms += now_ms() - replication->started_ms;
}

static void finish(struct replication *replication) {
    struct snapshot_cache *cache = replication->cache;
    struct snapshot *snapshot =
        replication->cancelled ? NULL : snapshots_find(&cache->policy, replication->step.id);
    if (snapshot && !replication->error.code)
        add_to_snapshot(replication, snapshot);
    if (!replication->cancelled)
        cache_policy_replicated(&cache->policy, replication->step, &replication->error);
    TAILQ_REMOVE(&cache->replications, replication, link);
    for (size_t i = 0; i < replication->fetches.count; i++) {
        snapshot_buffer_unref(replication->fetches.at[i].earlier);
        if (replication->fetches.at[i].staging)
            staging_release(replication->fetches.at[i].staging, false);
    }
    for (size_t i = 0; i < replication->replies.count; i++)
        message_free(replication->replies.at[i]);
    vec_free(&replication->replies);
    vec_free(&replication->fetches);
    free(replication->memory.allocations);
    message_free(replication->servers);
    free(replication);
    cache->users--;
}

static void keep_to_rate(struct replication *replication, uint64_t more) {
    uint64_t received = atomic_fetch_add(&replication->received, more) + more;
    uint64_t due_ms =
        replication->rate ? replication->started_ms + received * 1000 / replication->rate : 0;
    for (uint64_t now; due_ms && !replication->cancelled && (now = now_ms()) < due_ms;)
        usleep(1000 * (useconds_t)MIN(due_ms - now, 100));
}

static void populate_ahead(const struct staging_buffer *staging, uint64_t at) {
    if (!staging->touched && at % POPULATE_AHEAD == 0)
        staging_populate(staging->data + at, MIN(POPULATE_AHEAD, staging->size - at));
}

static bool copy_from_earlier(const struct fetch *fetch, size_t file, uint64_t begin,
                              uint64_t size) {
    uint64_t source;
    bool valid = fetch->earlier && snapshot_buffer_find_same_file(fetch->record, file,
                                                                  fetch->earlier->record, &source);
    for (uint64_t done = 0; valid && done < size; done += RECEIVE_SIZE) {
        populate_ahead(fetch->staging, begin + done);
        memcpy(fetch->staging->data + begin + done, fetch->earlier->staging->data + source + done,
               RECEIVE_SIZE);
        valid = !fetch->replication->cancelled &&
                snapshot_buffer_is_intact(fetch->record, fetch->staging->data, begin + done,
                                          RECEIVE_SIZE);
    }
    return valid;
}

static int receive_file(struct fetch *fetch, struct snapshot_client *client, uint64_t begin,
                        uint64_t size) {
    uint32_t rank = fetch->record->rank;
    int r = snapshot_client_begin_read(client, fetch->replication->step, rank, begin, size,
                                       &fetch->error);
    for (uint64_t at = begin; r == 0 && at < begin + size; at += RECEIVE_SIZE) {
        populate_ahead(fetch->staging, at);
        r = snapshot_client_receive(client, fetch->staging->data + at, RECEIVE_SIZE, &fetch->error);
        if (r == 0 &&
            !snapshot_buffer_is_intact(fetch->record, fetch->staging->data, at, RECEIVE_SIZE))
            r = error_set(&fetch->error, -EBADMSG,
                          "the staging buffer of rank %u arrived with a wrong checksum", rank);
        keep_to_rate(fetch->replication, RECEIVE_SIZE);
    }
    return r;
}

static void fetch_buffer(struct work *work) {
    struct fetch *fetch = CONTAINER_OF(work, struct fetch, work);
    struct snapshot_client client = client_for(fetch->replication, fetch->from);
    uint64_t begin = 0;
    int r = 0;
    for (size_t file = 0; r == 0 && file < fetch->record->n_sizes; file++) {
        uint64_t size = round_up(fetch->record->sizes[file], BLOCK_SIZE_DEFAULT);
        if (size && !copy_from_earlier(fetch, file, begin, size))
            r = receive_file(fetch, &client, begin, size);
        begin += size;
    }
    snapshot_client_close(&client);
}

/* Finds an earlier buffer of the same rank that has one of the record's frozen files. No other is
 * returned, since the reference keeps its staging buffer from being reused. */
static struct snapshot_buffer *find_earlier(const struct snapshot_cache *cache,
                                            const Pb__SnapshotBuffer *record) {
    const struct snapshot *snapshot;
    uint64_t offset;
    TAILQ_FOREACH_REVERSE(snapshot, &cache->policy.snapshots, snapshot_list, link) {
        struct snapshot_buffer *buffer = snapshot_find_buffer(snapshot, record->rank);
        for (size_t file = 0; buffer && file < record->n_sizes; file++)
            if (snapshot_buffer_find_same_file(record, file, buffer->record, &offset))
                return snapshot_buffer_ref(buffer);
    }
    return NULL;
}

static void fetched(struct work *work) {
    struct fetch *fetch = CONTAINER_OF(work, struct fetch, work);
    struct replication *replication = fetch->replication;
    if (!replication->error.code)
        replication->error = fetch->error;
    if (--replication->running == 0)
        finish(replication);
}

static void granted(struct staging_request *request, const struct error *err) {
    struct replication *replication = CONTAINER_OF(request, struct replication, memory);
    if (err)
        replication->error = *err;
    for (size_t i = 0; !err && i < replication->fetches.count; i++) {
        struct fetch *fetch = &replication->fetches.at[i];
        if (request->allocations[i].staging) {
            fetch->staging = request->allocations[i].staging;
            fetch->staging->kept = true;
        }
        fetch->earlier = find_earlier(replication->cache, fetch->record);
        fetch->work = (struct work){.run = fetch_buffer, .done = fetched};
        replication->running++;
        work_submit(replication->cache->node->workers, &fetch->work);
    }
    if (!replication->running)
        finish(replication);
}

static int list_fetches(struct replication *replication, const struct snapshot *snapshot) {
    for (size_t i = 0; i < replication->replies.count; i++) {
        const Pb__Inventory *inventory = replication->replies.at[i]->inventory;
        bool valid = inventory->n_snapshots == 1;
        for (size_t p = 0; valid && p < inventory->snapshots[0]->n_buffers; p++) {
            Pb__SnapshotBuffer *record = inventory->snapshots[0]->buffers[p];
            struct fetch fetch = {
                .replication = replication, .from = source_of(replication, i), .record = record};
            valid = snapshot_buffer_size_of(record) != UINT64_MAX &&
                    record->rank <= snapshot->world_size;
            if (!snapshot_find_buffer(snapshot, record->rank) &&
                !vec_push(&replication->fetches, fetch))
                return error_memory(&replication->error);
        }
        if (!valid)
            return error_set(&replication->error, -EPROTO,
                             "a node's list of its staging buffers is malformed");
    }
    return 0;
}

static int request_buffers(struct replication *replication, const struct snapshot *snapshot) {
    struct staging_pool *staging_pool = replication->cache->caches->staging_pool;
    struct allocation *allocations = new_array(replication->fetches.count, sizeof *allocations);
    replication->memory = (struct staging_request){.owner = replication->cache->policy.member,
                                                   .allocations = allocations,
                                                   .count = replication->fetches.count,
                                                   .unit = BLOCK_SIZE_DEFAULT,
                                                   .whole = true,
                                                   .answer = granted};
    int r = allocations ? 0 : error_memory(&replication->error);
    for (size_t i = 0; r == 0 && i < replication->fetches.count; i++) {
        struct fetch *fetch = &replication->fetches.at[i];
        uint64_t size = snapshot_buffer_size_of(fetch->record);
        if (fetch->record->rank == snapshot->world_size)
            r = staging_new_unbudgeted(staging_pool, size, &fetch->staging, &replication->error);
        else
            allocations[i] = (struct allocation){.rank = fetch->record->rank, .wanted = size};
    }
    if (r == 0)
        staging_pool_request(staging_pool, &replication->memory);
    return r;
}

static void describe(struct work *work) {
    struct replication *replication = CONTAINER_OF(work, struct replication, work);
    Pb__DescribeBuffers own = PB__DESCRIBE_BUFFERS__INIT;
    Pb__SnapshotRequest request = SNAPSHOT_REQUEST(DESCRIBE, describe, &own);
    for (size_t i = 0; !replication->error.code && i < replication->count; i++) {
        struct snapshot_client client = client_for(replication, source_of(replication, i));
        if (snapshot_client_request(&client, request, replication->step,
                                    &replication->replies.at[i], &replication->error) == 0)
            replication->replies.count++;
        snapshot_client_close(&client);
    }
}

static void described(struct work *work) {
    struct replication *replication = CONTAINER_OF(work, struct replication, work);
    const struct snapshot *snapshot =
        replication->cancelled ? NULL
                               : snapshots_find(&replication->cache->policy, replication->step.id);
    if (!snapshot)
        error_format(&replication->error, -ENOENT, 0, "the step has been dropped");
    if (!snapshot || replication->error.code || list_fetches(replication, snapshot) < 0 ||
        request_buffers(replication, snapshot) < 0)
        finish(replication);
}

void replication_fetch(struct snapshot_cache *cache, struct step_id step, uint32_t count) {
    struct replication *replication = calloc(1, sizeof *replication);
    if (!replication || !cache->servers || !vec_reserve(&replication->replies, count) ||
        !(replication->servers = message_copy(cache->servers))) {
        if (replication)
            vec_free(&replication->replies);
        free(replication);
        cache_policy_replicated(&cache->policy, step, &(struct error){-ENOMEM, "out of memory"});
        return;
    }
    replication->cache = cache;
    replication->step = step;
    replication->count = MIN(count, (uint32_t)replication->servers->n_ports - 1);
    replication->rate = cache->root.options.replica_rate;
    replication->silence_ms = cache->owner.silence_ms;
    replication->started_ms = now_ms();
    replication->work = (struct work){.run = describe, .done = described};
    cache->users++;
    TAILQ_INSERT_TAIL(&cache->replications, replication, link);
    work_submit(cache->node->workers, &replication->work);
}

void replication_cancel(struct snapshot_cache *cache) {
    struct replication *replication, *next;
    TAILQ_FOREACH_SAFE(replication, &cache->replications, link, next) {
        replication->cancelled = true;
        if (replication->memory.waiting) {
            staging_pool_cancel(cache->caches->staging_pool, &replication->memory);
            finish(replication);
        }
    }
}
