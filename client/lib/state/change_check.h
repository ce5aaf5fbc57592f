/* Detects that a shard has changed before a lazy save has copied it. A sample of each shard is
 * taken at the call, and compared with what arrives in the staging buffer. So a change shows even
 * if it has been undone since, as when averaged weights are swapped in and out. */
#pragma once

#include "client/lib/state/state.h"
#include "common/copy/mapping.h"

struct checked_piece {
    uint64_t offset, size; /* in the stream */
    uint32_t shard;
};

/* A client needs only one, since at most one of its saves is not staged yet. A zeroed struct is
 * empty. */
struct change_check {
    const dcp_state *state;
    struct mapping *samples; /* kept from one save to the next, since a GPU needs them pinned */
    vec_u64 starts;          /* the offset of each shard's sample */
    VEC(struct checked_piece) pieces;
    size_t next_piece;
    uint64_t checked; /* the stream has been checked up to this offset */
};

/* Takes the samples of host shards, and makes room for those of GPU shards. Borrows the state until
 * the save's copy is over. */
int change_check_start(struct change_check *change_check, const dcp_state *state,
                       struct error *err);

/* Records where each shard lies in the stream. The caller has validated the save's pieces. */
int change_check_locate(struct change_check *change_check, struct span pieces, struct error *err);

/* Checks the stream up to `done`, whose unchecked bytes must still be in the ring. Fails with
 * change_check_error(). */
int change_check_advance(struct change_check *change_check, uint64_t done, const uint8_t *ring,
                         uint64_t ring_size, struct error *err);

int change_check_error(const char *name, struct error *err);

void change_check_free(struct change_check *change_check);
