#include "daemon/transfer/folders.h"

#include "common/base/machine.h"
#include "common/base/message.h"
#include "common/repo/open.h"
#include "common/store/folder_message.h"

/* An unused folder is remembered long enough to span the ranks' queries about a checkpoint and the
 * load that follows. */
enum {
    LINGER_MS = 10000
};

struct known_folder {
    uint64_t device, inode;
    unsigned users;
    uint64_t expires_ms, progress_ms;
    TAILQ_HEAD(, folder_access) queue;
    TAILQ_ENTRY(known_folder) link;

    pthread_mutex_t mutex; /* guards the fields below */
    struct checkpoint_index *checkpoint_index;
    uint64_t changed;
    struct object *kept; /* NULL, or as from checkpoint_keep() */
};

static struct known_folder *find_or_add(struct folders *folders, const Pb__Folder *folder) {
    struct known_folder *known;
    TAILQ_FOREACH(known, &folders->all, link)
        if (known->device == folder->device && known->inode == folder->inode)
            return known;
    known = calloc(1, sizeof *known);
    if (!known)
        return NULL;
    known->device = folder->device;
    known->inode = folder->inode;
    TAILQ_INIT(&known->queue);
    pthread_mutex_init(&known->mutex, NULL);
    TAILQ_INSERT_HEAD(&folders->all, known, link);
    return known;
}

int folder_access_open(struct folder_access *access, struct folders *folders,
                       const Pb__Folder *folder, int descriptor, struct error *err) {
    *access = (struct folder_access){0};
    int r = store_from_message(folder, descriptor, &access->store, err);
    if (r == 0)
        r = folder_message_copy_file(folder, &access->file, err);
    if (r == 0 && !(access->known = find_or_add(folders, folder)))
        r = error_memory(err);
    if (r < 0) {
        store_unref(access->store);
        free(access->file);
        *access = (struct folder_access){0};
        return r;
    }
    checkpoint_id_read(&access->snapshot, from_binary(folder->snapshot));
    access->known->users++;
    return 0;
}

bool folder_access_is_for(const struct folder_access *access, const Pb__Folder *folder) {
    struct checkpoint_id snapshot = {0};
    if (folder)
        checkpoint_id_read(&snapshot, from_binary(folder->snapshot));
    return folder && checkpoint_id_equal(snapshot, access->snapshot) &&
           access->known->device == folder->device && access->known->inode == folder->inode &&
           span_equal(folder_message_file(folder), span_of(access->file ? access->file : ""));
}

void folder_access_note_progress(const struct folder_access *access, uint64_t now) {
    if (access->queued)
        access->known->progress_ms = now;
}

uint64_t folder_access_progress_ms(const struct folder_access *access) {
    return access->known->progress_ms;
}

/* The first access in the queue that may hold the folder and does not yet. */
static struct folder_access *next_due(const struct known_folder *known) {
    struct folder_access *access;
    TAILQ_FOREACH(access, &known->queue, link) {
        if (access->exclusive)
            return access == TAILQ_FIRST(&known->queue) && !access->held ? access : NULL;
        if (!access->held)
            return access;
    }
    return NULL;
}

void folder_access_queue(struct folder_access *access, bool exclusive,
                         void (*granted)(struct folder_access *access)) {
    access->exclusive = exclusive;
    access->granted = granted;
    access->queued = true;
    TAILQ_INSERT_TAIL(&access->known->queue, access, link);
    access->held = next_due(access->known) == access;
}

void folder_access_leave(struct folder_access *access) {
    if (!access->queued)
        return;
    struct known_folder *known = access->known;
    TAILQ_REMOVE(&known->queue, access, link);
    access->queued = access->held = false;
    for (struct folder_access *next; (next = next_due(known));) {
        next->held = true;
        next->granted(next);
    }
}

static void allow_retention(struct known_folder *known) {
    object_close(known->kept);
    known->kept = NULL;
}

void folder_access_close(struct folder_access *access) {
    if (!access->known)
        return;
    folder_access_leave(access);
    if (--access->known->users == 0 && !access->precedes_load)
        allow_retention(access->known);
    access->known->expires_ms =
        access->known->users || access->known->checkpoint_index ? now_ms() + LINGER_MS : 0;
    store_unref(access->store);
    free(access->file);
    *access = (struct folder_access){0};
}

int folder_access_checkpoint_index(const struct folder_access *access,
                                   struct checkpoint_index **out, struct error *err) {
    struct known_folder *known = access->known;
    struct checkpoint_stamp stamp;
    /* A snapshot is kept by its snapshot cache, and must be free to go once its load has ended. */
    struct object *kept =
        folder_access_is_for_snapshot(access) ? NULL : checkpoint_keep(access->store);
    int r = checkpoint_stamp(access->store, access->file, &stamp, err);
    pthread_mutex_lock(&known->mutex);
    allow_retention(known);
    known->kept = kept;
    if (r == 0 &&
        (!known->checkpoint_index || !checkpoint_id_equal(known->checkpoint_index->id, stamp.id) ||
         known->changed != stamp.changed)) {
        checkpoint_index_unref(known->checkpoint_index);
        known->checkpoint_index = NULL;
        known->changed = stamp.changed;
        r = checkpoint_open(access->store, access->file, &known->checkpoint_index, err);
    }
    if (r == 0)
        *out = checkpoint_index_ref(known->checkpoint_index);
    pthread_mutex_unlock(&known->mutex);
    return r;
}

void folders_expire(struct folders *folders, uint64_t time_ms) {
    struct known_folder *known, *next;
    TAILQ_FOREACH_SAFE(known, &folders->all, link, next) {
        if (known->users || known->expires_ms > time_ms)
            continue;
        TAILQ_REMOVE(&folders->all, known, link);
        allow_retention(known);
        checkpoint_index_unref(known->checkpoint_index);
        pthread_mutex_destroy(&known->mutex);
        free(known);
    }
}
