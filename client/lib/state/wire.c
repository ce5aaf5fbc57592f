#include "client/lib/state/wire.h"

#include "common/tensor/layout_wire.h"

int state_pack(dcp_state *state, struct error *err) {
    if (state->packed.count)
        return 0;
    layout_pack(&state->layout, &state->packed);
    if (state->packed.failed) {
        buffer_free(&state->packed);
        return error_memory(err);
    }
    state->hash = hash_of(buffer_span(&state->packed));
    return 0;
}

bool state_shard_memory(const dcp_state *state, size_t shard, struct shard_memory *memory) {
    const struct held_shard *held = &state->held.at[shard];
    struct box box = layout_box(&state->layout, shard);
    *memory = (struct shard_memory){
        .address = (uintptr_t)held->data,
        .element_size = layout_element_size(&state->layout, state->layout.shards.at[shard].leaf),
        .dims = box.dims,
        .extent = box.extent,
        .strides = state->strides.at + held->strides,
    };
    return memory->element_size && box_volume(box);
}

int state_check_memory(const dcp_state *state, bool for_load, struct error *err) {
    for (size_t shard = 0; shard < state->held.count; shard++) {
        struct shard_memory memory;
        if (!state_shard_memory(state, shard, &memory))
            continue;
        uint32_t leaf = state->layout.shards.at[shard].leaf;
        if (!memory.address)
            return error_set(err, -EFAULT, "'%s' has no storage; allocate it first",
                             show_name(&state->layout, leaf).text);
        for (unsigned d = 0; for_load && d < memory.dims; d++)
            if (memory.strides[d] == 0 && memory.extent[d] > 1)
                return error_set(err, -EINVAL,
                                 "'%s' is expanded, so its elements share memory; load into a "
                                 "contiguous copy",
                                 show_name(&state->layout, leaf).text);
    }
    return 0;
}

bool state_collect_values(const dcp_state *state, struct blobs *values) {
    for (size_t shard = 0; shard < state->layout.shards.count; shard++) {
        uint32_t leaf = state->layout.shards.at[shard].leaf;
        if (layout_is_value(&state->layout, leaf) &&
            !blobs_add(values, buffer_span(&state->values.at[leaf])))
            return false;
    }
    return true;
}

static int take_values(dcp_state *state, const Pb__Blobs *message, struct error *err) {
    struct blobs values;
    if (!blobs_view(message, &values) ||
        blobs_count(&values) != state->held.count - state->tensor_shards)
        return error_set(err, -EBADMSG, "dcpd sent the wrong number of values");
    for (size_t shard = 0, next = 0; shard < state->layout.shards.count; shard++) {
        uint32_t leaf = state->layout.shards.at[shard].leaf;
        struct span value =
            layout_is_value(&state->layout, leaf) ? blobs_get(&values, next++) : (struct span){0};
        if (!value.size)
            continue;
        struct buffer encoded = {0};
        buffer_add(&encoded, value.data, value.size);
        if (encoded.failed)
            return error_memory(err);
        state_put_value(state, leaf, encoded);
    }
    return 0;
}

int state_take_loaded(dcp_state *state, const Pb__Outcome *outcome, struct error *err) {
    if (outcome->result_case != PB__OUTCOME__RESULT_LOAD)
        return error_set(err, -EBADMSG, "dcpd answered a load with another result");
    state->missing.count = 0;
    if (!vec_append(&state->missing, outcome->load->missing, outcome->load->n_missing))
        return error_memory(err);
    return take_values(state, outcome->load->values, err);
}

int state_take_described(dcp_state *state, const Pb__Outcome *outcome, struct error *err) {
    if (outcome->result_case != PB__OUTCOME__RESULT_DESCRIPTION)
        return error_set(err, -EBADMSG, "dcpd answered a query with another result");
    int r = layout_read_tree(&state->layout, outcome->description->tree, err);
    size_t count = state->layout.leaves.count;
    if (!vec_reserve(&state->values, count)) {
        layout_free(&state->layout);
        return error_memory(err);
    }
    while (state->values.count < count)
        state->values.at[state->values.count++] = (struct buffer){0};
    buffer_free(&state->packed);
    for (uint32_t leaf = 0; r == 0 && leaf < count; leaf++)
        if (layout_is_value(&state->layout, leaf))
            r = state_add_shard(state, leaf, &(struct dcp_shard){0}, err);
    if (r == 0)
        r = take_values(state, outcome->description->values, err);
    state->saved_world_size = outcome->description->world_size;
    state->shapes_inferred = outcome->description->shapes_inferred;
    state->described =
        r == 0 && checkpoint_id_read(&state->id, from_binary(outcome->description->checkpoint_id));
    return r;
}
