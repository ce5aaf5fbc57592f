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
struct turn {
    struct store *store;
    char *file; /* NULL, or the one file in the folder that is to be loaded */
    struct known_folder *known;
    struct checkpoint_id snapshot; /* zero unless it is for one in the folder, which is a root */
    bool exclusive, queued, held;
    bool heralds; /* a load that is to follow, so the checkpoint is held a while longer */
    void (*granted)(struct turn *turn); /* not called within turn_queue() */
    TAILQ_ENTRY(turn) link;
};

/* Takes the descriptor, even on failure. A zeroed turn and a failed one can be closed. */
int turn_open(struct turn *turn, struct folders *folders, const Pb__Folder *folder, int descriptor,
              struct error *err);
bool turn_is_for(const struct turn *turn, const Pb__Folder *folder);

static inline bool turn_is_for_snapshot(const struct turn *turn) {
    return turn->snapshot.daemon || turn->snapshot.save;
}

/* Those in line wait as long as the ones before them make progress. */
void turn_note_progress(const struct turn *turn, uint64_t now);
uint64_t turn_progress_ms(const struct turn *turn);

void turn_queue(struct turn *turn, bool exclusive, void (*granted)(struct turn *turn));
void turn_leave(struct turn *turn);
void turn_close(struct turn *turn);

/* A reference to what the folder holds now, which retention then leaves alone. Blocks; callable
 * from any thread. */
int turn_checkpoint_index(const struct turn *turn, struct checkpoint_index **out,
                          struct error *err);

/* Forgets the folders that nobody has used for a while before then. */
void folders_expire(struct folders *folders, uint64_t time_ms);
