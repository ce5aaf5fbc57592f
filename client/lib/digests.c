#include "client/lib/digests.h"

#include "client/lib/gpu/samples.h"
#include "client/lib/state/sample.h"
#include "client/lib/state/wire.h"
#include "common/tensor/layout.h"

/* A tensor is hashed in parts of this size. A part fits in a core's cache. */
#define PART_SIZE (512 * KIB)

static bool add_digest(vec_u64 *digests, size_t shard, struct span content) {
    return vec_push(digests, shard << 32 | (uint32_t)hash_short(content));
}

static bool add_host_shard(vec_u64 *digests, size_t shard, const struct shard_memory *memory,
                           struct buffer *scratch) {
    struct sample sample = sample_for_digest(memory);
    struct span bytes = {(const uint8_t *)(uintptr_t)memory->address, sample_size(sample)};
    if (!sample_is_in_place(sample)) {
        buffer_truncate(scratch, 0);
        if (!(bytes.data = buffer_extend(scratch, bytes.size)))
            return false;
        sample_gather(sample, scratch->at);
    }
    return add_digest(digests, shard, bytes);
}

static int locate_only_shard(void *memory, uint64_t shard, struct shard_memory *out) {
    (void)shard;
    *out = *(const struct shard_memory *)memory;
    return 1;
}

struct part {
    uint64_t begin;
    uint8_t *bytes;
};

static int gather_part(void *context, const struct rows *rows) {
    const struct part *part = context;
    struct rows in_part = *rows;
    in_part.stream -= part->begin;
    return gather_rows(part->bytes, &in_part);
}

/* Hashes every element in row-major order, so that neither the strides nor the device matter. */
static int add_all_bytes(const dcp_state *state, const struct gpu_shards *gpu, uint32_t shard,
                         struct shard_memory *memory, vec_u64 *digests, struct error *err) {
    const uint64_t whole_shard[PIECE_HEAD_WORDS] = {0};
    uint64_t size = layout_shard_bytes(&state->layout, shard), hashes[2] = {0};
    struct span chain = {(const uint8_t *)hashes, sizeof hashes};
    struct regions stream = {0};
    struct part part = {.bytes = malloc(PART_SIZE)};
    if (!part.bytes)
        return error_memory(err);
    int r = regions_build(&stream, (struct span){(const uint8_t *)whole_shard, sizeof whole_shard},
                          size, locate_only_shard, memory, err);
    for (uint64_t end; r == 0 && part.begin < size; part.begin = end) {
        end = MIN(part.begin + PART_SIZE, size);
        r = state->held.at[shard].memory == DCP_HOST
                ? regions_walk(&stream, part.begin, end, gather_part, &part)
                : gpu_shard_read(gpu, shard, &stream, part.begin, end, part.bytes, err);
        hashes[0] = hash_short(chain);
        hashes[1] = hash_short((struct span){part.bytes, end - part.begin});
    }
    regions_free(&stream);
    free(part.bytes);
    return r < 0 || add_digest(digests, shard, chain) ? r : error_memory(err);
}

static int add_gpu_shards(const dcp_state *state, const struct gpu_shards *gpu,
                          const vec_u32 *shards, vec_u64 *digests, struct error *err) {
    struct buffer samples = {0};
    int r = gpu_shards_sample(gpu, shards, &samples, err);
    for (size_t i = 0, at = 0; r == 0 && i < shards->count; i++) {
        struct shard_memory memory;
        state_shard_memory(state, shards->at[i], &memory);
        struct span sample = {samples.at + at, sample_size(sample_for_digest(&memory))};
        r = add_digest(digests, shards->at[i], sample) ? 0 : error_memory(err);
        at += sample.size;
    }
    buffer_free(&samples);
    return r;
}

int digests_collect(const dcp_state *state, const struct gpu_shards *gpu, vec_u64 *digests,
                    struct error *err) {
    const struct layout *layout = &state->layout;
    struct buffer scratch = {0};
    vec_u32 on_gpu = {0};
    bool ok = true;
    int r = 0;
    for (uint32_t shard = 0; ok && r == 0 && shard < layout->shards.count; shard++) {
        uint32_t leaf = layout->shards.at[shard].leaf;
        struct shard_memory memory;
        /* An empty mapping gets no digest, because other ranks' keys may replace it. */
        if (layout->leaves.at[leaf].type == LEAF_VALUE)
            ok = add_digest(digests, shard, buffer_span(&state->values.at[leaf]));
        else if (layout_leaf_bytes(layout, leaf) != layout_shard_bytes(layout, shard) ||
                 !state_shard_memory(state, shard, &memory))
            continue;
        else if (leaf < state->compare_all.count && state->compare_all.at[leaf] &&
                 layout_shard_bytes(layout, shard) > SMALL_TENSOR)
            r = add_all_bytes(state, gpu, shard, &memory, digests, err);
        else if (state->held.at[shard].memory == DCP_HOST)
            ok = add_host_shard(digests, shard, &memory, &scratch);
        else if (!path_is_rank_local(layout_path(layout, leaf)))
            ok = vec_push(&on_gpu, shard);
    }
    if (!ok)
        r = error_memory(err);
    else if (r == 0 && on_gpu.count)
        r = add_gpu_shards(state, gpu, &on_gpu, digests, err);
    buffer_free(&scratch);
    vec_free(&on_gpu);
    return r;
}
