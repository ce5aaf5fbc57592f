/* Noticing that a shard has changed before a lazy save has copied it. A sample of each shard is
 * taken at the call, and compared with what arrives in the staging buffer. So a change shows even
 * if it has been undone since, as when averaged weights are swapped in and out. */
#pragma once

#include "client/lib/state.h"
#include "common/copy/mapping.h"

struct watched_piece {
    uint64_t offset, size; /* in the stream */
    uint32_t shard;
};

/* A client has one, since it has one save at most that is not staged. A zeroed one is empty. */
struct watch {
    const dcp_state *state;
    struct mapping *samples; /* kept from one save to the next, since a GPU needs it pinned */
    vec_u64 starts;          /* of each shard's sample */
    VEC(struct watched_piece) pieces;
    size_t next_piece;
    uint64_t checked; /* of the stream */
};

/* Takes the samples of host shards, and makes room for those of GPU shards. Borrows the state until
 * the save's copy is over. */
int watch_start(struct watch *watch, const dcp_state *state, struct error *err);

/* Notes where the save's pieces, which have been checked, put the shards. */
int watch_locate(struct watch *watch, struct span pieces, struct error *err);

/* Checks the stream up to `done`, which is in the ring. Fails as watch_fail() does. */
int watch_check(struct watch *watch, uint64_t done, const uint8_t *ring, uint64_t ring_size,
                struct error *err);

int watch_fail(const char *name, struct error *err);

void watch_free(struct watch *watch);
