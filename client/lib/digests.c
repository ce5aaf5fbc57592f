#include "client/lib/digests.h"

#include "client/lib/gpu/samples.h"
#include "client/lib/state/sample.h"
#include "client/lib/state/wire.h"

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
    for (uint32_t shard = 0; ok && shard < layout->shards.count; shard++) {
        uint32_t leaf = layout->shards.at[shard].leaf;
        struct shard_memory memory;
        /* An empty mapping gets no digest, because other ranks' keys may replace it. */
        if (layout->leaves.at[leaf].type == LEAF_VALUE)
            ok = add_digest(digests, shard, buffer_span(&state->values.at[leaf]));
        else if (layout_leaf_bytes(layout, leaf) != layout_shard_bytes(layout, shard) ||
                 !state_shard_memory(state, shard, &memory))
            continue;
        else if (state->held.at[shard].memory == DCP_HOST)
            ok = add_host_shard(digests, shard, &memory, &scratch);
        else if (!path_is_rank_local(layout_path(layout, leaf)))
            ok = vec_push(&on_gpu, shard);
    }
    int r = !ok            ? error_memory(err)
            : on_gpu.count ? add_gpu_shards(state, gpu, &on_gpu, digests, err)
                           : 0;
    buffer_free(&scratch);
    vec_free(&on_gpu);
    return r;
}
