#include "daemon/io/folders.h"

#include "common/base/machine.h"
#include "common/base/message.h"
#include "common/repo/open.h"
#include "common/store/folder_message.h"

/* Long enough to span the ranks' questions about a checkpoint and the load that follows. */
enum {
    LINGER_MS = 10000
};

struct known_folder {
    uint64_t device, inode;
    unsigned users;
    uint64_t expires_ms, progress_ms;
    TAILQ_HEAD(, turn) line;
    TAILQ_ENTRY(known_folder) link;

    pthread_mutex_t mutex; /* for the rest */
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
    TAILQ_INIT(&known->line);
    pthread_mutex_init(&known->mutex, NULL);
    TAILQ_INSERT_HEAD(&folders->all, known, link);
    return known;
}

int turn_open(struct turn *turn, struct folders *folders, const Pb__Folder *folder, int descriptor,
              struct error *err) {
    *turn = (struct turn){0};
    int r = store_from_message(folder, descriptor, &turn->store, err);
    if (r == 0)
        r = folder_message_copy_file(folder, &turn->file, err);
    if (r == 0 && !(turn->known = find_or_add(folders, folder)))
        r = error_memory(err);
    if (r < 0) {
        store_unref(turn->store);
        free(turn->file);
        *turn = (struct turn){0};
        return r;
    }
    checkpoint_id_read(&turn->snapshot, from_binary(folder->snapshot));
    turn->known->users++;
    return 0;
}

bool turn_is_for(const struct turn *turn, const Pb__Folder *folder) {
    struct checkpoint_id snapshot = {0};
    if (folder)
        checkpoint_id_read(&snapshot, from_binary(folder->snapshot));
    return folder && checkpoint_id_equal(snapshot, turn->snapshot) &&
           turn->known->device == folder->device && turn->known->inode == folder->inode &&
           span_equal(folder_message_file(folder), span_of(turn->file ? turn->file : ""));
}

void turn_note_progress(const struct turn *turn, uint64_t now) {
    if (turn->queued)
        turn->known->progress_ms = now;
}

uint64_t turn_progress_ms(const struct turn *turn) {
    return turn->known->progress_ms;
}

/* The first in line that may hold the folder and does not yet. */
static struct turn *next_due(const struct known_folder *known) {
    struct turn *turn;
    TAILQ_FOREACH(turn, &known->line, link) {
        if (turn->exclusive)
            return turn == TAILQ_FIRST(&known->line) && !turn->held ? turn : NULL;
        if (!turn->held)
            return turn;
    }
    return NULL;
}

void turn_queue(struct turn *turn, bool exclusive, void (*granted)(struct turn *turn)) {
    turn->exclusive = exclusive;
    turn->granted = granted;
    turn->queued = true;
    TAILQ_INSERT_TAIL(&turn->known->line, turn, link);
    turn->held = next_due(turn->known) == turn;
}

void turn_leave(struct turn *turn) {
    if (!turn->queued)
        return;
    struct known_folder *known = turn->known;
    TAILQ_REMOVE(&known->line, turn, link);
    turn->queued = turn->held = false;
    for (struct turn *next; (next = next_due(known));) {
        next->held = true;
        next->granted(next);
    }
}

static void let_go(struct known_folder *known) {
    object_close(known->kept);
    known->kept = NULL;
}

void turn_close(struct turn *turn) {
    if (!turn->known)
        return;
    turn_leave(turn);
    if (--turn->known->users == 0 && !turn->heralds)
        let_go(turn->known);
    turn->known->expires_ms =
        turn->known->users || turn->known->checkpoint_index ? now_ms() + LINGER_MS : 0;
    store_unref(turn->store);
    free(turn->file);
    *turn = (struct turn){0};
}

int turn_checkpoint_index(const struct turn *turn, struct checkpoint_index **out,
                          struct error *err) {
    struct known_folder *known = turn->known;
    struct checkpoint_stamp stamp;
    /* A snapshot is kept by its vault, and must be free to go once its load has ended. */
    struct object *kept = turn_is_for_snapshot(turn) ? NULL : checkpoint_keep(turn->store);
    int r = checkpoint_stamp(turn->store, turn->file, &stamp, err);
    pthread_mutex_lock(&known->mutex);
    let_go(known);
    known->kept = kept;
    if (r == 0 &&
        (!known->checkpoint_index || !checkpoint_id_equal(known->checkpoint_index->id, stamp.id) ||
         known->changed != stamp.changed)) {
        checkpoint_index_unref(known->checkpoint_index);
        known->checkpoint_index = NULL;
        known->changed = stamp.changed;
        r = checkpoint_open(turn->store, turn->file, &known->checkpoint_index, err);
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
        let_go(known);
        checkpoint_index_unref(known->checkpoint_index);
        pthread_mutex_destroy(&known->mutex);
        free(known);
    }
}
