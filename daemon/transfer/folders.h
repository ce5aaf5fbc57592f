/* The folders in use, each with a queue. Commits to one folder happen in the order of their saves,
 * and a load waits for the saves before it. A folder's manifest is parsed once, however many ranks
 * ask. */
#pragma once

#include "common/format/checkpoint_index.h"
#include "proto/client.pb-c.h"

struct known_folder;

struct folders {
    TAILQ_HEAD(, known_folder) all;
};

/* A folder that a client has named, and a place in its queue. */
struct folder_access {
    struct store *store;
    char *file; /* NULL, or the one file in the folder that is to be loaded */
    struct known_folder *known;
    struct checkpoint_id snapshot; /* zero unless it is for a snapshot of this root */
    bool exclusive, queued, held;
    bool precedes_load; /* a load will follow, so retention is held off a while longer */
    void (*granted)(struct folder_access *access); /* not called within folder_access_queue() */
    TAILQ_ENTRY(folder_access) link;
};

/* Takes the descriptor, even on failure. An access that is zeroed, or has failed to open, may be
 * closed. */
int folder_access_open(struct folder_access *access, struct folders *folders,
                       const Pb__Folder *folder, int descriptor, struct error *err);
bool folder_access_is_for(const struct folder_access *access, const Pb__Folder *folder);

static inline bool folder_access_is_for_snapshot(const struct folder_access *access) {
    return access->snapshot.daemon || access->snapshot.save;
}

/* An access in the queue does not time out while those before it make progress. */
void folder_access_note_progress(const struct folder_access *access, uint64_t now);
uint64_t folder_access_progress_ms(const struct folder_access *access);

void folder_access_queue(struct folder_access *access, bool exclusive,
                         void (*granted)(struct folder_access *access));
void folder_access_leave(struct folder_access *access);
void folder_access_close(struct folder_access *access);

/* Gives a reference to the index of the checkpoint that the folder holds now, which retention then
 * leaves alone. Blocks, and any thread may call it. */
int folder_access_checkpoint_index(const struct folder_access *access,
                                   struct checkpoint_index **out, struct error *err);

/* Forgets the unused folders that have expired by `time_ms`. */
void folders_expire(struct folders *folders, uint64_t time_ms);
