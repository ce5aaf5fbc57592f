/* The functions of dcp.h that build and read a state. */
#include "client/lib/state/state.h"

#include "common/tensor/value.h"

_Static_assert((int)DCP_KEY_NAME == KEY_NAME && (int)DCP_KEY_RANK == KEY_RANK &&
                   DCP_MAX_DEPTH == MAX_DEPTH,
               "dcp.h and the format must agree");

int dcp_state_new(dcp_state **out) {
    dcp_state *state = calloc(1, sizeof *state);
    if (!state)
        return error_memory(last_error());
    atomic_init(&state->references, 1);
    *out = state;
    return 0;
}

void dcp_state_free(dcp_state *state) {
    if (!state || atomic_fetch_sub(&state->references, 1) > 1)
        return;
    layout_free(&state->layout);
    vec_free(&state->held);
    vec_free(&state->strides);
    for (size_t i = 0; i < state->values.count; i++)
        buffer_free(&state->values.at[i]);
    vec_free(&state->values);
    vec_free(&state->compare_all);
    buffer_free(&state->packed);
    vec_free(&state->missing);
    free(state);
}

static int check_idle(const dcp_state *state, struct error *err) {
    if (!atomic_load(&state->busy))
        return 0;
    return error_set(err, -EBUSY,
                     "the state is in use; wait until its save is staged or its load is done");
}

int state_acquire(dcp_state *state, struct error *err) {
    int r = check_idle(state, err);
    if (r == 0) {
        atomic_store(&state->busy, true);
        atomic_fetch_add(&state->references, 1);
    }
    return r;
}

void state_release(dcp_state *state) {
    atomic_store(&state->busy, false);
    dcp_state_free(state);
}

int state_encode_path(const struct dcp_key *keys, size_t depth, struct buffer *path,
                      struct error *err) {
    for (size_t i = 0; i < depth; i++) {
        struct key key = {(enum key_kind)keys[i].kind, {NULL, 0}, keys[i].number};
        if (key.kind == KEY_NAME) {
            if (keys[i].number < 0 || keys[i].number > (int64_t)MIB)
                return error_set(err, -EINVAL, "a key is longer than the limit of 1 MiB");
            key.name = (struct span){(const uint8_t *)keys[i].name, (size_t)keys[i].number};
        }
        path_append(path, &key);
    }
    return path->failed ? error_memory(err) : 0;
}

static int add_leaf(dcp_state *state, const struct dcp_key *keys, size_t depth, unsigned type,
                    size_t dims, const uint64_t *shape, struct error *err) {
    struct buffer path = {0};
    uint32_t leaf = 0;
    int r = check_idle(state, err);
    if (r == 0)
        r = state_encode_path(keys, depth, &path, err);
    if (r == 0 && !vec_reserve(&state->values, 1))
        r = error_memory(err);
    if (r == 0)
        r = layout_add_leaf(&state->layout, buffer_span(&path), type,
                            (unsigned)MIN(dims, UINT32_MAX), shape, &leaf, err);
    if (r == 0)
        r = error_set(err, -EEXIST, "'%s' is already in the state",
                      show_path(buffer_span(&path)).text);
    buffer_free(&path);
    if (r < 0)
        return r;
    state->values.at[state->values.count++] = (struct buffer){0};
    buffer_free(&state->packed);
    return (int)leaf;
}

int dcp_state_add_tensor(dcp_state *state, const struct dcp_key *path, size_t depth, int dtype,
                         size_t dims, const uint64_t *shape) {
    if (!dtype_get((unsigned)dtype))
        return error_set(last_error(), -EINVAL, "%d is not a dtype", dtype);
    return add_leaf(state, path, depth, (unsigned)dtype, dims, shape, last_error());
}

static int check_leaf(const dcp_state *state, int leaf, bool value, struct error *err) {
    if (leaf < 0 || (size_t)leaf >= state->layout.leaves.count ||
        layout_is_value(&state->layout, (uint32_t)leaf) != value)
        return error_set(err, -EINVAL, "the state has no %s with the number %d",
                         value ? "value" : "tensor", leaf);
    return check_idle(state, err);
}

int state_add_shard(dcp_state *state, uint32_t leaf, const struct dcp_shard *shard,
                    struct error *err) {
    static const uint64_t zeros[MAX_DIMS];
    unsigned dims = state->layout.leaves.at[leaf].dims;
    const uint64_t *extent = shard->extent ? shard->extent : layout_shape(&state->layout, leaf);
    if (!vec_reserve(&state->held, 1) || !vec_reserve(&state->strides, dims))
        return error_memory(err);
    int r = layout_add_shard(&state->layout, leaf, 0, shard->offset ? shard->offset : zeros, extent,
                             err);
    if (r < 0)
        return r;
    uint64_t dense[MAX_DIMS];
    strides_of(extent, dims, dense);
    state->held.at[state->held.count++] =
        (struct held_shard){shard->data, shard->stream, shard->memory, state->strides.count};
    for (unsigned d = 0; d < dims; d++)
        state->strides.at[state->strides.count++] =
            shard->strides ? shard->strides[d] : (int64_t)dense[d];
    state->tensor_shards += !layout_is_value(&state->layout, leaf);
    state->gpu_shards += shard->memory == DCP_CUDA;
    buffer_free(&state->packed);
    return 0;
}

int dcp_state_add_shard(dcp_state *state, int leaf, const struct dcp_shard *shard) {
    struct error *err = last_error();
    int r = check_leaf(state, leaf, false, err);
    if (r == 0 && shard->memory != DCP_HOST && shard->memory != DCP_CUDA)
        r = error_set(err, -EINVAL, "a shard's memory must be DCP_HOST or DCP_CUDA");
    return r < 0 ? r : state_add_shard(state, (uint32_t)leaf, shard, err);
}

int dcp_state_set_frozen(dcp_state *state, int leaf, int frozen) {
    int r = check_leaf(state, leaf, false, last_error());
    if (r < 0)
        return r;
    state->layout.leaves.at[leaf].frozen = frozen != 0;
    buffer_free(&state->packed);
    return 0;
}

int dcp_state_compare_all_bytes(dcp_state *state, int leaf) {
    int r = check_leaf(state, leaf, false, last_error());
    if (r < 0)
        return r;
    while (state->compare_all.count <= (size_t)leaf)
        if (!vec_push(&state->compare_all, false))
            return error_memory(last_error());
    state->compare_all.at[leaf] = true;
    return 0;
}

int dcp_state_set_data(dcp_state *state, void *const *data, size_t count) {
    struct error *err = last_error();
    int r = check_idle(state, err);
    if (r == 0 && count != state->tensor_shards)
        r = error_set(err, -EINVAL, "%zu addresses were given for %zu shards", count,
                      state->tensor_shards);
    for (size_t i = 0; r == 0 && i < state->held.count; i++)
        if (!layout_is_value(&state->layout, state->layout.shards.at[i].leaf))
            state->held.at[i].data = *data++;
    return r;
}

int state_encode_value(const struct dcp_value *value, struct buffer *out, struct error *err) {
    struct value_item item = {.tag = VALUE_NONE};
    switch (value ? value->type : DCP_NONE) {
    case DCP_NONE:
        break;
    case DCP_BOOLEAN:
        item.tag = value->integer ? VALUE_TRUE : VALUE_FALSE;
        break;
    case DCP_INTEGER:
        item = (struct value_item){.tag = VALUE_INT, .integer = value->integer};
        break;
    case DCP_REAL:
        item = (struct value_item){.tag = VALUE_FLOAT, .real = value->real};
        break;
    case DCP_STRING:
    case DCP_BYTES:
        item.tag = value->type == DCP_STRING ? VALUE_STRING : VALUE_BYTES;
        item.bytes = (struct span){value->data, value->size};
        if (item.tag == VALUE_STRING && !is_utf8(item.bytes))
            return error_set(err, -EINVAL, "a string is not valid UTF-8; save it as DCP_BYTES");
        break;
    case DCP_ENCODED:
        if (!value_is_valid((struct span){value->data, value->size}))
            return error_set(err, -EINVAL, "an encoded value is malformed or nested too deep");
        buffer_add(out, value->data, value->size);
        return out->failed ? error_memory(err) : 0;
    default:
        return error_set(err, -EINVAL, "%d is not a type of value", (int)value->type);
    }
    value_append(out, &item);
    return out->failed ? error_memory(err) : 0;
}

void state_put_value(dcp_state *state, uint32_t leaf, struct buffer encoded) {
    uint8_t type = value_is_empty_mapping(buffer_span(&encoded)) ? LEAF_EMPTY_MAPPING : LEAF_VALUE;
    if (type != state->layout.leaves.at[leaf].type)
        buffer_free(&state->packed);
    state->layout.leaves.at[leaf].type = type;
    buffer_free(&state->values.at[leaf]);
    state->values.at[leaf] = encoded;
}

int dcp_state_add_value(dcp_state *state, const struct dcp_key *path, size_t depth,
                        const struct dcp_value *value) {
    struct error *err = last_error();
    struct buffer encoded = {0};
    int r = state_encode_value(value, &encoded, err);
    int leaf = r < 0 ? r : add_leaf(state, path, depth, LEAF_VALUE, 0, NULL, err);
    r = leaf < 0 ? leaf : state_add_shard(state, (uint32_t)leaf, &(struct dcp_shard){0}, err);
    if (r < 0) {
        buffer_free(&encoded);
        return r;
    }
    state_put_value(state, (uint32_t)leaf, encoded);
    return leaf;
}

int dcp_state_set_value(dcp_state *state, int leaf, const struct dcp_value *value) {
    struct error *err = last_error();
    struct buffer encoded = {0};
    int r = check_leaf(state, leaf, true, err);
    if (r == 0)
        r = state_encode_value(value, &encoded, err);
    if (r == 0)
        state_put_value(state, (uint32_t)leaf, encoded);
    else
        buffer_free(&encoded);
    return r;
}

int dcp_state_get_encoded(const dcp_state *state, int leaf, struct dcp_value *out) {
    int r = check_leaf(state, leaf, true, last_error());
    if (r == 0)
        *out = (struct dcp_value){.type = DCP_ENCODED,
                                  .data = state->values.at[leaf].at,
                                  .size = state->values.at[leaf].count};
    return r;
}

struct dcp_value state_decode_value(struct span encoded) {
    struct span rest = encoded;
    struct value_item item;
    switch (value_next(&rest, &item) ? item.tag : VALUE_NONE) {
    case VALUE_NONE:
        return (struct dcp_value){.type = DCP_NONE};
    case VALUE_FALSE:
    case VALUE_TRUE:
        return (struct dcp_value){.type = DCP_BOOLEAN, .integer = item.tag == VALUE_TRUE};
    case VALUE_INT:
        return (struct dcp_value){.type = DCP_INTEGER, .integer = item.integer};
    case VALUE_FLOAT:
        return (struct dcp_value){.type = DCP_REAL, .real = item.real};
    case VALUE_STRING:
    case VALUE_BYTES:
        return (struct dcp_value){.type = item.tag == VALUE_STRING ? DCP_STRING : DCP_BYTES,
                                  .data = item.bytes.data,
                                  .size = item.bytes.size};
    default:
        return (struct dcp_value){.type = DCP_ENCODED, .data = encoded.data, .size = encoded.size};
    }
}

int dcp_state_get_value(const dcp_state *state, int leaf, struct dcp_value *out) {
    int r = check_leaf(state, leaf, true, last_error());
    if (r == 0)
        *out = state_decode_value(buffer_span(&state->values.at[leaf]));
    return r;
}

size_t dcp_state_leaf_count(const dcp_state *state) {
    return state->layout.leaves.count;
}

int dcp_state_get_leaf(const dcp_state *state, int leaf, struct dcp_leaf *out) {
    const struct layout *layout = &state->layout;
    if (leaf < 0 || (size_t)leaf >= layout->leaves.count)
        return error_set(last_error(), -EINVAL, "the state has no leaf with the number %d", leaf);
    out->dtype = layout_is_value(layout, (uint32_t)leaf) ? 0 : layout->leaves.at[leaf].type;
    out->dims = layout->leaves.at[leaf].dims;
    out->shape = layout_shape(layout, (uint32_t)leaf);
    out->depth = 0;
    struct key key;
    for (struct span rest = layout_path(layout, (uint32_t)leaf); path_next(&rest, &key);)
        out->path[out->depth++] =
            (struct dcp_key){(enum dcp_key_kind)key.kind, (const char *)key.name.data,
                             key.kind == KEY_NAME ? (int64_t)key.name.size : key.number};
    return 0;
}

int dcp_state_find(const dcp_state *state, const struct dcp_key *path, size_t depth) {
    struct error *err = last_error();
    struct buffer encoded = {0};
    int r = state_encode_path(path, depth, &encoded, err);
    if (r == 0) {
        uint32_t leaf = intern_find(&state->layout.paths, buffer_span(&encoded));
        r = leaf != NO_INDEX ? (int)leaf
                             : error_set(err, -ENOENT, "the state has no '%s'",
                                         show_path(buffer_span(&encoded)).text);
    }
    buffer_free(&encoded);
    return r;
}

size_t dcp_state_missing(const dcp_state *state, const uint32_t **leaves) {
    if (leaves)
        *leaves = state->missing.at;
    return state->missing.count;
}

uint32_t dcp_state_saved_world_size(const dcp_state *state) {
    return state->saved_world_size;
}

int dcp_state_shapes_inferred(const dcp_state *state) {
    return state->shapes_inferred;
}

int dcp_state_set_scaling(dcp_state *state, uint32_t block_size, int through_dtype) {
    int r = check_idle(state, last_error());
    if (r == 0 && through_dtype && !dtype_is_float((unsigned)through_dtype))
        r = error_set(last_error(), -EINVAL, "scaled numbers need a floating-point dtype");
    if (r == 0) {
        state->scale_block = block_size;
        state->through_dtype = (uint32_t)through_dtype;
    }
    return r;
}
