/* The blocks of a load whose checksums a rank takes while it copies them, so that they pass through
 * a core once and not twice. The daemon still does the comparing. */
#pragma once

#include "common/repo/stream_files.h"
#include "proto/client.pb-c.h"

struct delegated {
    uint32_t file;
    uint64_t offset;
};

/* A zeroed one is empty. */
struct delegation {
    vec_u32 blocks;              /* of the stream, ascending */
    VEC(struct delegated) homes; /* for each */
    size_t confirmed;
};

/* Takes the blocks that lie within one of the rank's shards and that no other rank has taken, and
 * tells `files` not to check them. False if memory runs out. */
bool delegation_make(struct delegation *delegation, struct stream_files *files,
                     const struct layout *wanted, const vec_u64 *pieces);

/* Fails unless the rank has given the right checksum for each block before `done`. */
int delegation_confirm(struct delegation *delegation, const struct stream_files *files,
                       const Pb__Progress *progress, struct error *err);

void delegation_free(struct delegation *delegation);
