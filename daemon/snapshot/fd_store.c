#include "daemon/snapshot/fd_store.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/format/root_names.h"
#include "common/store/folder_message.h"
#include "daemon/core/member/snapshot_list.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/buffers.h"
#include "daemon/snapshot/server.h"

/* The prefixes of the names in the fd store. An upgraded daemon finds its snapshots by them, so
 * they must never change, and neither must the field numbers of FdStoreRecord. A snapshot buffer's
 * prefix is "image". */
#define RECORD "record"
#define BUFFER "image"
#define ROOT "root"

struct entry_name {
    char text[64];
};

static struct entry_name name_of(const char *kind, uint64_t first, uint64_t second) {
    struct entry_name name;
    snprintf(name.text, sizeof name.text, "%s-%" PRIx64 "-%" PRIx64, kind, first, second);
    return name;
}

static struct entry_name snapshot_name(const char *kind, const struct snapshot *snapshot) {
    return name_of(kind, snapshot->step.id.daemon, snapshot->step.id.save);
}

static void put(struct entry_name name, int descriptor) {
    int r = systemd_notify(descriptor, "FDSTORE=1\nFDPOLL=0\nFDNAME=%s", name.text);
    if (r < 0)
        log_line(LOG_WARNING, "a snapshot will not outlive a restart: telling systemd: %s",
                 strerror(-r));
}

static void remove_entry(const char *name) {
    systemd_notify(-1, "FDSTOREREMOVE=1\nFDNAME=%s", name);
}

static void put_record(const struct snapshot_cache *cache, const struct snapshot *snapshot) {
    Pb__FdStoreRecord record = PB__FD_STORE_RECORD__INIT;
    Pb__RootOptions options = cache->root.options;
    record.serial = snapshot->records;
    record.snapshot = snapshot_describe(snapshot, (struct selection){.replicas = true});
    record.path = to_binary(span_of(cache->root.store->path));
    record.device = cache->root.device;
    record.inode = cache->root.inode;
    Pb__Folder folder;
    store_to_message(cache->root.store, &folder);
    record.confined = folder.confined;
    record.file_mode = folder.file_mode;
    record.options = &options;
    record.job = cache->owner.name;
    record.attempt = to_binary(buffer_span(&cache->owner.attempt));
    record.ranks = cache->policy.ranks;
    record.timeout_ms = cache->owner.timeout_ms;
    record.silence_ms = cache->owner.silence_ms;
    record.servers = cache->servers;
    record.server_host = (char *)snapshot_server_host(cache);
    struct buffer packed = {0};
    message_pack(&record, &packed);
    int descriptor = memfd_create("dcpd-record", MFD_CLOEXEC);
    if (descriptor >= 0 && record.snapshot && !packed.failed &&
        write(descriptor, packed.at, packed.count) == (ssize_t)packed.count)
        put(snapshot_name(RECORD, snapshot), descriptor);
    if (descriptor >= 0)
        close(descriptor);
    message_free(record.snapshot);
    buffer_free(&packed);
}

void fd_store_add(struct snapshot_cache *cache, struct snapshot *snapshot) {
    if (!systemd_present())
        return;
    if (!cache->in_fd_store)
        put(name_of(ROOT, cache->root.device, cache->root.inode),
            store_to_message(cache->root.store, &(Pb__Folder){0}));
    cache->in_fd_store = true;
    for (; snapshot->stored < snapshot->buffers.count; snapshot->stored++) {
        const struct staging_buffer *staging = snapshot->buffers.at[snapshot->stored]->staging;
        if (staging)
            put(snapshot_name(BUFFER, snapshot), staging->descriptor);
    }
    snapshot->records++;
    put_record(cache, snapshot);
}

void fd_store_remove(const struct snapshot *snapshot) {
    if (!snapshot->records)
        return;
    remove_entry(snapshot_name(RECORD, snapshot).text);
    remove_entry(snapshot_name(BUFFER, snapshot).text);
}

void fd_store_remove_root(const struct snapshot_cache *cache) {
    if (cache->in_fd_store)
        remove_entry(name_of(ROOT, cache->root.device, cache->root.inode).text);
}

void fd_store_leave(struct snapshot_cache *cache) {
    if (!cache->in_fd_store)
        return;
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &cache->policy.snapshots, link) {
        snapshot->records = 0;
        for (size_t i = 0; i < snapshot->buffers.count; i++)
            if (snapshot->buffers.at[i]->staging)
                snapshot->buffers.at[i]->staging->in_fd_store = true;
    }
    snapshots_clear(&cache->policy);
}

/* A descriptor that the service manager has passed on. */
struct entry {
    const char *name;
    int descriptor; /* or -1 once it is taken */
    struct stat status;
    Pb__FdStoreRecord *record;
    bool wanted;
};

struct restored_descriptors {
    struct caches *caches;
    struct entry *entries;
    size_t count;
};

static Pb__FdStoreRecord *read_record(const struct entry *entry) {
    size_t size = (size_t)entry->status.st_size;
    uint8_t *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, entry->descriptor, 0);
    if (bytes == MAP_FAILED)
        return NULL;
    Pb__FdStoreRecord *record =
        message_unpack(&pb__fd_store_record__descriptor, (struct span){bytes, size});
    munmap(bytes, size);
    if (record && record->snapshot && record->options && record->servers)
        return record;
    message_free(record);
    return NULL;
}

/* Finds an entry that has not been taken. An `inode` of 0 matches any. */
static struct entry *find_entry(const struct restored_descriptors *restored, struct entry_name name,
                                uint64_t inode) {
    for (size_t i = 0; i < restored->count; i++) {
        struct entry *entry = &restored->entries[i];
        if (entry->descriptor >= 0 && strcmp(entry->name, name.text) == 0 &&
            (!inode || entry->status.st_ino == inode))
            return entry;
    }
    return NULL;
}

static void keep_entry(const struct restored_descriptors *restored, struct entry_name name) {
    for (size_t i = 0; i < restored->count; i++)
        restored->entries[i].wanted |= strcmp(restored->entries[i].name, name.text) == 0;
}

static int restore_cache(const struct restored_descriptors *restored,
                         const Pb__FdStoreRecord *record, struct snapshot_cache **out,
                         struct error *err) {
    if ((*out = cache_find(restored->caches, record->device, record->inode)))
        return 0;
    struct entry_name name = name_of(ROOT, record->device, record->inode);
    struct entry *entry = find_entry(restored, name, 0);
    if (!entry)
        return error_set(err, -ENOENT, "its root is missing");
    Pb__Folder folder = PB__FOLDER__INIT;
    folder.path = record->path;
    folder.file_mode = record->file_mode;
    folder.confined = record->confined;
    struct root root = {NULL, record->device, record->inode, root_options_of(record->options)};
    int opened = store_from_message(&folder, entry->descriptor, &root.store, err);
    entry->descriptor = -1;
    if (opened < 0)
        return opened;
    struct job_settings owner = {.name = record->job,
                                 .attempt = {record->attempt.data, record->attempt.len, 0, false},
                                 .timeout_ms = record->timeout_ms,
                                 .silence_ms = record->silence_ms};
    int r = cache_new(restored->caches, &root, &owner, record->ranks, out, err);
    store_unref(root.store);
    if (r < 0)
        return r;
    (*out)->in_fd_store = true;
    keep_entry(restored, name);
    return 0;
}

static int restore_buffer(const struct restored_descriptors *restored, struct snapshot *snapshot,
                          const Pb__SnapshotBuffer *record, struct error *err) {
    uint64_t size = snapshot_buffer_size_of(record);
    struct staging_buffer *staging = NULL;
    struct entry *entry = find_entry(restored, snapshot_name(BUFFER, snapshot), record->inode);
    if (size && (!entry || (uint64_t)entry->status.st_size < size))
        return error_set(err, -ENOENT, "a staging buffer is missing; raise FileDescriptorStoreMax");
    if (size) {
        int descriptor = entry->descriptor;
        entry->descriptor = -1;
        if (staging_adopt(restored->caches->staging_pool, descriptor, record->rank,
                          record->rank == snapshot->world_size, &staging, err) < 0)
            return error_code(err);
    }
    return snapshot_add_buffer(snapshot, snapshot_buffer_new(record, staging)) ? 0
                                                                               : error_memory(err);
}

/* Opens the snapshot server on its former port, since that is the port that the other nodes
 * know. */
static void restore_server(struct snapshot_cache *cache, const Pb__FdStoreRecord *record) {
    struct error err;
    snapshot_server_set_list(cache, record->servers);
    if (cache->servers && *record->server_host &&
        snapshot_server_open(cache, record->server_host,
                             (uint16_t)cache->servers->ports[cache->servers->own], &err) < 0)
        log_about(LOG_WARNING, about_job(cache->owner.name), "%s", err.message);
}

static void restore_snapshot(const struct restored_descriptors *restored,
                             const Pb__FdStoreRecord *record) {
    const Pb__HeldSnapshot *held = record->snapshot;
    struct step_id step = step_from_message(held->step);
    struct snapshot_cache *cache = NULL;
    struct snapshot *snapshot = NULL;
    struct error err;
    int r = restore_cache(restored, record, &cache, &err);
    if (r >= 0 && !(snapshot = snapshots_add(&cache->policy, step, held->world_size)))
        r = error_memory(&err);
    for (size_t i = 0; r == 0 && i < held->n_buffers; i++)
        r = restore_buffer(restored, snapshot, held->buffers[i], &err);
    if (r < 0) {
        log_about(LOG_ERR, about_step(record->job, step.step), "step %" PRId64 " is lost: %s",
                  step.step, err.message);
        if (snapshot)
            snapshots_drop(&cache->policy, snapshot);
        return;
    }
    snapshot->lineage = lineage_from_message(held->lineage);
    snapshot->pending = false;
    snapshot->durable = snapshot->evictable = held->durable;
    snapshot->records = record->serial;
    snapshot->stored = snapshot->buffers.count;
    if (snapshot->durable && step.step > cache->policy.durable.step)
        cache->policy.durable = step;
    if (snapshot == snapshots_newest(&cache->policy))
        restore_server(cache, record);
    keep_entry(restored, snapshot_name(RECORD, snapshot));
    keep_entry(restored, snapshot_name(BUFFER, snapshot));
    metrics_job_statistics(&restored->caches->node->metrics, record->job)->staged =
        snapshots_newest(&cache->policy)->step.step;
    if (snapshot->durable)
        metrics_flushed(&restored->caches->node->metrics, record->job, step.step);
    log_about(LOG_INFO, about_step(record->job, step.step),
              "step %" PRId64 " of %s has outlived the restart", step.step,
              cache->root.store->path);
}

static bool is_latest(const struct restored_descriptors *restored, const struct entry *entry) {
    for (size_t i = 0; entry->record && i < restored->count; i++) {
        const struct entry *other = &restored->entries[i];
        if (other->record && other->record->serial > entry->record->serial &&
            strcmp(other->name, entry->name) == 0)
            return false;
    }
    return entry->record;
}

static bool is_of_kind(const char *name, const char *kind) {
    return span_starts_with(span_of(name), span_of(kind)) && name[strlen(kind)] == '-';
}

void fd_store_restore(struct caches *caches, vec_passed *passed) {
    struct restored_descriptors restored = {caches,
                                            new_array(passed->count, sizeof *restored.entries), 0};
    for (size_t i = 0; restored.entries && i < passed->count; i++) {
        struct entry entry = {.name = passed->at[i].name, .descriptor = passed->at[i].descriptor};
        bool is_record = is_of_kind(entry.name, RECORD);
        if (!(is_record || is_of_kind(entry.name, BUFFER) || is_of_kind(entry.name, ROOT)) ||
            fstat(entry.descriptor, &entry.status) < 0)
            continue;
        entry.record = is_record ? read_record(&entry) : NULL;
        restored.entries[restored.count++] = entry;
        passed->at[i].descriptor = -1;
    }
    for (size_t i = 0; i < restored.count; i++)
        if (is_latest(&restored, &restored.entries[i]))
            restore_snapshot(&restored, restored.entries[i].record);
    for (size_t i = 0; i < restored.count; i++) {
        const struct entry *entry = &restored.entries[i];
        if (!entry->wanted)
            remove_entry(entry->name);
        if (entry->descriptor >= 0)
            close(entry->descriptor);
        message_free(entry->record);
    }
    free(restored.entries);
}
