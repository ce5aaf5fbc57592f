/* Slots, which tell the files of one rank apart. */
#pragma once

#include "common/base/util.h"

/* A file holds at most one shard of a tensor, so a rank's nth shard of a tensor goes to slot n *
 * SLOT_KINDS, plus whichever of these flags apply. */
enum {
    /* No safetensors header: the tensor is rank-local, or its dtype is not portable. */
    SLOT_BARE = 1,
    SLOT_FROZEN = 2,
    SLOT_KINDS = 4,
};

static inline bool slot_is_safetensors(uint32_t slot) {
    return !(slot & SLOT_BARE);
}

#define SLOT_UNWRITTEN NO_INDEX      /* a replica that another rank writes, or an empty shard */
#define SLOT_MANIFEST (NO_INDEX - 1) /* a value, which is stored in the manifest */

struct planned_file {
    uint32_t rank, slot;
    uint64_t data_size;
};
