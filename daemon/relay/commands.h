/* Between a relay and its thread in the CUDA worker, which are the same program: each command on
 * their socket gets one reply. Closing the socket aborts NCCL. */
#pragma once

#include <limits.h>

#include "common/base/error.h"
#include "common/base/util.h"

enum {
    INVITATION_BYTES = 128
};

struct relay_command {
    enum {
        RELAY_INVITE, /* replies with an invitation */
        RELAY_JOIN,   /* comes with the descriptor of the parcel, shared memory of `size` slices */
        RELAY_EXCHANGE, /* the parcel holds this rank's slice, and is to hold all */
    } kind;
    uint32_t rank, size;
    uint64_t slice, timeout_ms;
    uint8_t uuid[16], invitation[INVITATION_BYTES];
    char library[PATH_MAX];
};

struct relay_reply {
    struct error error;
    uint8_t invitation[INVITATION_BYTES];
};
