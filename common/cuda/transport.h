/* The ways in which the bytes of a GPU shard reach a staging buffer. */
#pragma once

#include "common/base/error.h"
#include "common/base/hash.h"

/* The numbers are positions in transport_bytes. */
enum transport {
    TRANSPORT_IPC,  /* the worker opens a legacy IPC handle */
    TRANSPORT_VMM,  /* the worker maps the descriptors of cuMemCreate()'s chunks */
    TRANSPORT_COPY, /* the trainer copies */
    TRANSPORTS
};

static inline const char *transport_name(enum transport transport) {
    return transport == TRANSPORT_IPC ? "ipc" : transport == TRANSPORT_VMM ? "vmm" : "copy";
}

/* Returns the code by which the worker says that it could not use this transport. Any other code
 * means that it could use none. */
static inline int transport_code(enum transport transport) {
    return transport == TRANSPORT_IPC ? -EXDEV : -EMEDIUMTYPE;
}

/* The worker could take the shards, but declines because the trainer's own copy is the better
 * choice. */
enum {
    DECLINED_AS_SLOWER = -ETIME,
    DECLINED_WITHOUT_CONTEXT = -ENOLINK,
};

static inline bool transport_was_declined(int code) {
    return code == DECLINED_AS_SLOWER || code == DECLINED_WITHOUT_CONTEXT;
}

static inline int decline_without_context(struct error *err) {
    return error_set(err, DECLINED_WITHOUT_CONTEXT,
                     "a load is not worth a new context for dcpd's CUDA worker");
}

/* What a trainer writes to a probe in its GPU memory, for the worker to read back. */
struct probe_pattern {
    uint64_t words[512];
};

static inline void probe_pattern_fill(struct probe_pattern *pattern, uint64_t seed) {
    for (size_t i = 0; i < COUNT_OF(pattern->words); i++)
        seed = pattern->words[i] = hash_short((struct span){(const uint8_t *)&seed, sizeof seed});
}
