/* A rank's shard files: their safetensors headers and their place in its stream. */
#pragma once

#include "common/format/file_names.h"
#include "common/format/slot.h"
#include "common/tensor/piece.h"

/* The header of every shard file in safetensors form starts with this text, after its length. */
#define SHARD_FILE_MARK "{\"__metadata__\":{\"dcpd\":"

struct shard_file {
    uint32_t slot;
    struct buffer header; /* padded to a page; empty unless the slot is safetensors */
    uint64_t size;
};

struct rank_files {
    VEC(struct shard_file) files; /* ordered by slot */
    vec_segments segments;        /* one for each file */
    vec_u64 pieces;
    uint64_t stream_size;
};

/* A node's layout and its part of a plan. */
struct planned_shards {
    const struct layout *layout;
    const uint32_t *slots;
    const uint64_t *offsets;
    /* For each leaf: the name that replaces its dotted name, or no data. */
    const struct span *names;
};

/* Builds the files of the rank that holds the shards from `begin` to `end`. Its pieces number those
 * shards from 0. The zeroed `out` needs rank_files_free() even on failure. */
int rank_files_build(struct rank_files *out, const struct planned_shards *plan, size_t begin,
                     size_t end, struct error *err);
void rank_files_free(struct rank_files *files);
