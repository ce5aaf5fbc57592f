/* The folders in use. Commits to one take turns in the order of their saves, a load waits for the
 * saves before it, and its manifest is parsed once however many ranks ask. */
#pragma once

#include "common/format/checkpoint_index.h"
#include "proto/client.pb-c.h"

struct known_folder;

struct folders {
    TAILQ_HEAD(, known_folder) all;
};

/* A folder that a client has named, and a place in the line for it. */
struct folder_access {
    struct store *store;
    char *file; /* NULL, or the one file in the folder that is to be loaded */
    struct known_folder *known;
    struct checkpoint_id snapshot; /* zero unless it is for one in the folder, which is a root */
    bool exclusive, queued, held;
    bool precedes_load; /* a load that is to follow, so the checkpoint is held a while longer */
    void (*granted)(struct folder_access *access); /* not called within folder_access_queue() */
    TAILQ_ENTRY(folder_access) link;
};

/* Takes the descriptor, even on failure. A zeroed turn and a failed one can be closed. */
int folder_access_open(struct folder_access *access, struct folders *folders,
                       const Pb__Folder *folder, int descriptor, struct error *err);
bool folder_access_is_for(const struct folder_access *access, const Pb__Folder *folder);

static inline bool folder_access_is_for_snapshot(const struct folder_access *access) {
    return access->snapshot.daemon || access->snapshot.save;
}

/* Those in line wait as long as the ones before them make progress. */
void folder_access_note_progress(const struct folder_access *access, uint64_t now);
uint64_t folder_access_progress_ms(const struct folder_access *access);

void folder_access_queue(struct folder_access *access, bool exclusive,
                         void (*granted)(struct folder_access *access));
void folder_access_leave(struct folder_access *access);
void folder_access_close(struct folder_access *access);

/* A reference to what the folder holds now, which retention then leaves alone. Blocks; callable
 * from any thread. */
int folder_access_checkpoint_index(const struct folder_access *access,
                                   struct checkpoint_index **out, struct error *err);

/* Forgets the folders that nobody has used for a while before then. */
void folders_expire(struct folders *folders, uint64_t time_ms);
