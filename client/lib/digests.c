#include "client/lib/digests.h"

#include "client/lib/state_wire.h"

/* Appends the elements below dimension `d` in row-major order. */
static void gather(const struct shard_memory *memory, unsigned d, uint64_t address,
                   struct buffer *out) {
    uint64_t run = 1;
    unsigned dense = memory->dims;
    for (; dense > d &&
           (memory->extent[dense - 1] == 1 || (uint64_t)memory->strides[dense - 1] == run);
         dense--)
        run *= memory->extent[dense - 1];
    if (dense == d)
        buffer_add(out, (const void *)(uintptr_t)address, run * memory->element_size);
    for (uint64_t i = 0; dense > d && i < memory->extent[d]; i++)
        gather(memory, d + 1, address + i * (uint64_t)memory->strides[d] * memory->element_size,
               out);
}

bool digests_collect(const dcp_state *state, vec_u64 *digests) {
    const struct layout *layout = &state->layout;
    struct buffer elements = {0};
    bool ok = true;
    for (size_t shard = 0; ok && shard < layout->shards.count; shard++) {
        uint32_t leaf = layout->shards.at[shard].leaf;
        uint64_t bytes = layout_leaf_bytes(layout, leaf);
        struct span content = buffer_span(&state->values.at[leaf]);
        struct shard_memory memory;
        if (bytes && bytes <= SMALL_TENSOR && bytes == layout_shard_bytes(layout, shard) &&
            state->held.at[shard].memory == DCP_HOST && state_shard_memory(state, shard, &memory)) {
            buffer_truncate(&elements, 0);
            gather(&memory, 0, memory.address, &elements);
            content = buffer_span(&elements);
        }
        /* An empty mapping gives way to other ranks' keys, and so differs from nothing. */
        if (content.size && layout->leaves.at[leaf].type != LEAF_EMPTY_MAPPING)
            ok = vec_push(digests, shard << 32 | (uint32_t)hash_short(content));
    }
    ok &= !elements.failed;
    buffer_free(&elements);
    return ok;
}
