#include "daemon/snapshot/memory_store.h"

#include <unistd.h>

#include "common/format/file_names.h"
#include "common/format/manifest.h"
#include "common/format/root_names.h"
#include "daemon/core/member/snapshot_list.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/buffers.h"
#include "daemon/snapshot/client.h"

struct memory_store {
    struct store store;
    struct snapshot_cache *cache;
    struct step_id step;
    Pb__Offer *offer;
    Pb__ServerList *servers;
    struct snapshot local;
    uint64_t silence_ms;
    atomic_bool cancelled;

    pthread_mutex_t mutex;
    VEC(struct snapshot_client) idle;
    struct work freeing;
    TAILQ_ENTRY(memory_store) link;
};

struct memory_object {
    struct object object;
    uint32_t rank;
    const struct snapshot_buffer *buffer; /* NULL if it is on another node */
    uint64_t offset;                      /* in its rank's buffer */
};

static struct memory_store *memory_of(struct store *store) {
    return CONTAINER_OF(store, struct memory_store, store);
}

static void free_on_loop(struct work *work) {
    struct memory_store *memory = CONTAINER_OF(work, struct memory_store, freeing);
    for (size_t i = 0; i < memory->idle.count; i++)
        snapshot_client_close(&memory->idle.at[i]);
    vec_free(&memory->idle);
    snapshot_release_buffers(&memory->local);
    message_free(memory->offer);
    message_free(memory->servers);
    memory->cache->users--;
    free(memory->store.path);
    free(memory);
}

static void memory_free(struct store *store) {
    struct memory_store *memory = memory_of(store);
    memory->freeing = (struct work){.done = free_on_loop};
    work_submit(memory->cache->node->workers, &memory->freeing);
}

static struct snapshot_client take_client(struct memory_store *memory, uint32_t rank) {
    struct snapshot_client client =
        snapshot_client_make(memory->cache, memory->servers, memory->offer->holders[rank],
                             memory->silence_ms, &memory->cancelled);
    pthread_mutex_lock(&memory->mutex);
    for (size_t i = 0; i < memory->idle.count; i++) {
        if (memory->idle.at[i].to == client.to) {
            client = memory->idle.at[i];
            memory->idle.at[i] = memory->idle.at[--memory->idle.count];
            break;
        }
    }
    pthread_mutex_unlock(&memory->mutex);
    return client;
}

/* Puts the client back for reuse. A store returns only an error code, so the cause goes to the
 * log. */
static int return_client(struct memory_store *memory, struct snapshot_client *client,
                         const struct error *err) {
    pthread_mutex_lock(&memory->mutex);
    if (!vec_push(&memory->idle, *client))
        snapshot_client_close(client);
    pthread_mutex_unlock(&memory->mutex);
    if (err->code)
        log_line(LOG_WARNING, "a snapshot cannot be fetched: %s", err->message);
    return err->code ? -EREMOTEIO : 0;
}

static bool find_rank(const struct memory_store *memory, const char *name, uint32_t *rank,
                      uint32_t *slot) {
    *rank = memory->local.world_size;
    *slot = 0;
    return strcmp(name, MANIFEST_NAME) == 0 ||
           (memory_name_read(name, rank, slot) && *rank < memory->local.world_size);
}

static int memory_open(struct store *store, const char *name, unsigned flags, struct object **out) {
    (void)flags;
    struct memory_store *memory = memory_of(store);
    struct memory_object file = {.object.store = store};
    uint32_t slot;
    if (!find_rank(memory, name, &file.rank, &slot))
        return -ENOENT;
    file.buffer = snapshot_find_buffer(&memory->local, file.rank);
    const Pb__SnapshotBuffer *record = file.buffer ? file.buffer->record : NULL;
    Pb__SnapshotReply *reply = NULL;
    int r = 0;
    if (!record) {
        struct snapshot_client client = take_client(memory, file.rank);
        struct error err = {0};
        snapshot_client_describe(&client, memory->step, file.rank, &reply, &record, &err);
        r = return_client(memory, &client, &err);
    }
    if (r == 0 && !snapshot_buffer_find_file(record, slot, &file.offset, &file.object.status.size))
        r = -ENOENT;
    message_free(reply);
    struct memory_object *object = r < 0 ? NULL : malloc(sizeof *object);
    if (!object)
        return r < 0 ? r : -ENOMEM;
    *object = file;
    store_ref(store);
    *out = &object->object;
    return 0;
}

static int memory_read(struct object *object, void *data, size_t size, uint64_t offset) {
    const struct memory_object *file = CONTAINER_OF(object, struct memory_object, object);
    struct memory_store *memory = memory_of(object->store);
    if (offset > object->status.size || size > object->status.size - offset)
        return -ENODATA;
    if (!size)
        return 0;
    if (file->buffer) {
        memcpy(data, file->buffer->staging->data + file->offset + offset, size);
        return 0;
    }
    struct snapshot_client client = take_client(memory, file->rank);
    struct error err = {0};
    snapshot_client_read(&client, memory->step, file->rank, file->offset + offset, data, size,
                         &err);
    return return_client(memory, &client, &err);
}

static void memory_close(struct object *object) {
    store_unref(object->store);
    free(CONTAINER_OF(object, struct memory_object, object));
}

static void memory_pause(struct store *store, unsigned ms) {
    (void)store;
    usleep(1000 * ms);
}

static const struct store_ops memory_ops = {.open = memory_open,
                                            .read = memory_read,
                                            .close = memory_close,
                                            .pause = memory_pause,
                                            .free = memory_free};

struct snapshot_buffer *memory_store_locate(struct store *store, const char *name,
                                            uint64_t *offset) {
    uint32_t rank, slot;
    uint64_t size;
    struct snapshot_buffer *buffer =
        store->ops == &memory_ops && find_rank(memory_of(store), name, &rank, &slot)
            ? snapshot_find_buffer(&memory_of(store)->local, rank)
            : NULL;
    return buffer && buffer->staging &&
                   snapshot_buffer_find_file(buffer->record, slot, offset, &size)
               ? buffer
               : NULL;
}

static struct memory_store *find(const struct snapshot_cache *cache, struct checkpoint_id id) {
    struct memory_store *memory;
    TAILQ_FOREACH(memory, &cache->offered, link)
        if (checkpoint_id_equal(memory->step.id, id))
            break;
    return memory;
}

int memory_store_substitute(const struct snapshot_cache *cache, struct folder_access *access,
                            struct error *err) {
    if (!folder_access_is_for_snapshot(access))
        return 0;
    struct memory_store *memory = cache ? find(cache, access->snapshot) : NULL;
    if (!memory)
        return error_set(err, -ESTALE, "the snapshot is no longer on offer; resume again");
    store_unref(access->store);
    access->store = store_ref(&memory->store);
    return 0;
}

static bool add(struct snapshot_cache *cache, const Pb__Offer *offer) {
    struct memory_store *memory = malloc(sizeof *memory);
    if (!memory)
        return false;
    struct buffer path = {0};
    buffer_print(&path, "the snapshot of %s/%s", cache->root.store->path,
                 step_name(step_from_message(offer->step).step).text);
    *memory = (struct memory_store){.store = {&memory_ops, 1, (char *)path.at},
                                    .cache = cache,
                                    .step = step_from_message(offer->step),
                                    .offer = message_copy(offer),
                                    .servers = message_copy(cache->servers),
                                    .local.world_size = (uint32_t)offer->n_holders - 1,
                                    .silence_ms = cache->owner.silence_ms,
                                    .mutex = PTHREAD_MUTEX_INITIALIZER};
    cache->users++;
    TAILQ_INSERT_TAIL(&cache->offered, memory, link);
    const struct snapshot *held = snapshots_find(&cache->policy, memory->step.id);
    bool ok = !path.failed && memory->offer && memory->servers;
    for (size_t i = 0; ok && held && i < held->buffers.count; i++)
        ok = snapshot_add_buffer(&memory->local, snapshot_buffer_ref(held->buffers.at[i]));
    return ok;
}

bool memory_stores_offer(struct snapshot_cache *cache, const Pb__Offers *offers) {
    memory_stores_withdraw(cache);
    bool ok = cache->servers && (cache->offers = message_copy(offers));
    for (size_t i = 0; ok && i < offers->n_offers; i++)
        ok = !offers->offers[i]->n_holders || add(cache, offers->offers[i]);
    if (!ok)
        memory_stores_withdraw(cache);
    return ok;
}

void memory_stores_withdraw(struct snapshot_cache *cache) {
    message_free(cache->offers);
    cache->offers = NULL;
    for (struct memory_store *memory; (memory = TAILQ_FIRST(&cache->offered));) {
        TAILQ_REMOVE(&cache->offered, memory, link);
        memory->cancelled = true;
        store_unref(&memory->store);
    }
}
