/* The commands from a relay to its thread in the CUDA worker. Both are the same program, so they
 * exchange plain structs. Each command gets one reply. Closing the socket aborts NCCL. */
#pragma once

#include <limits.h>

#include "common/base/error.h"
#include "common/base/util.h"

enum {
    NCCL_ID_BYTES = 128
};

struct relay_command {
    enum {
        RELAY_MAKE_ID,  /* replies with a new NCCL id */
        RELAY_JOIN,     /* comes with the descriptor of the batch, shared memory of `size` slices */
        RELAY_EXCHANGE, /* the batch holds this rank's slice, and is to hold all */
    } kind;
    uint32_t rank, size;
    uint64_t slice, timeout_ms;
    uint8_t uuid[16], nccl_id[NCCL_ID_BYTES];
    char library[PATH_MAX];
};

struct relay_reply {
    struct error error;
    uint8_t nccl_id[NCCL_ID_BYTES];
};
