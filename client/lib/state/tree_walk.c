/* The functions of dcp.h that traverse a tree, and that convert it to and from a state. */
#include "client/lib/base/library.h"
#include "client/lib/state/state.h"
#include "client/lib/state/tree.h"
#include "common/tensor/value.h"

static bool is_leaf(const dcp_tree *node, enum dcp_traversal rule);

/* Whether the node, or anything in it, keeps its container from being stored as one value. */
static bool forces_descent(const dcp_tree *node, enum dcp_traversal rule) {
    return node->kind == DCP_TREE_TENSOR || !is_leaf(node, rule);
}

static bool is_leaf(const dcp_tree *node, enum dcp_traversal rule) {
    if (node->kind == DCP_TREE_RANKS ||
        (node->kind == DCP_TREE_MAPPING && node->children.count && rule == DCP_INTO_MAPPINGS))
        return false;
    /* PyTorch does not look for mappings in a tuple. */
    if (node->kind == DCP_TREE_TUPLE)
        rule = DCP_TO_TENSORS;
    for (size_t i = 0; i < node->children.count; i++)
        if (forces_descent(node->children.at[i], rule))
            return false;
    return true;
}

static void encode(const dcp_tree *node, struct buffer *out) {
    if (node->kind == DCP_TREE_VALUE) {
        buffer_add(out, node->encoded.at, node->encoded.count);
        return;
    }
    enum value_tag tag = node->kind == DCP_TREE_LIST    ? VALUE_LIST
                         : node->kind == DCP_TREE_TUPLE ? VALUE_TUPLE
                                                        : VALUE_MAPPING;
    value_append(out, &(struct value_item){.tag = tag, .count = node->children.count});
    for (size_t i = 0; i < node->children.count; i++) {
        struct dcp_key key = tree_key(node, i);
        struct span name = {(const uint8_t *)key.name, (size_t)key.number};
        if (key.kind == DCP_KEY_NAME)
            value_append(out, &(struct value_item){.tag = VALUE_STRING, .bytes = name});
        else if (key.kind == DCP_KEY_NUMBER)
            value_append(out, &(struct value_item){.tag = VALUE_INT, .integer = key.number});
        encode(node->children.at[i], out);
    }
}

static int encoded_of(dcp_tree *node, struct span *out, struct error *err) {
    if (forces_descent(node, DCP_TO_TENSORS))
        return error_set(err, -EINVAL,
                         "a tensor, or a container with a tensor or ranks in it, is no value");
    if (node->kind != DCP_TREE_VALUE) {
        buffer_free(&node->encoded);
        encode(node, &node->encoded);
    }
    *out = buffer_span(&node->encoded);
    return node->encoded.failed ? error_memory(err) : 0;
}

int dcp_tree_value(dcp_tree *tree, struct dcp_value *out) {
    struct span encoded;
    int r = encoded_of(tree, &encoded, last_error());
    if (r == 0)
        *out = state_decode_value(encoded);
    return r;
}

struct walk {
    enum dcp_traversal rule;
    dcp_visitor *visit;
    void *context;
    struct dcp_key path[DCP_MAX_DEPTH];
};

static int walk_children(struct walk *walk, const dcp_tree *node, size_t depth) {
    if (depth == DCP_MAX_DEPTH)
        return error_set(last_error(), -EINVAL, "a tree is nested more than %d deep",
                         DCP_MAX_DEPTH);
    int r = 0;
    for (size_t i = 0; r == 0 && i < node->children.count; i++) {
        dcp_tree *child = node->children.at[i];
        walk->path[depth] = tree_key(node, i);
        r = is_leaf(child, walk->rule) ? walk->visit(walk->context, walk->path, depth + 1, child)
                                       : walk_children(walk, child, depth + 1);
    }
    return r;
}

int dcp_tree_traverse(dcp_tree *tree, enum dcp_traversal rule, dcp_visitor *visit, void *context) {
    struct walk walk = {.rule = rule, .visit = visit, .context = context};
    return walk_children(&walk, tree, 0);
}

static int add_to_state(void *state, const struct dcp_key *path, size_t depth, dcp_tree *leaf) {
    const struct dcp_tensor *tensor = dcp_tree_tensor(leaf);
    if (!tensor) {
        struct span encoded;
        int r = encoded_of(leaf, &encoded, last_error());
        if (r == 0)
            r = dcp_state_add_value(
                state, path, depth,
                &(struct dcp_value){DCP_ENCODED, .data = encoded.data, .size = encoded.size});
        return MIN(r, 0);
    }
    int number =
        dcp_state_add_tensor(state, path, depth, tensor->dtype, tensor->dims, tensor->shape);
    int r = MIN(number, 0);
    for (size_t i = 0; r == 0 && i < tensor->shard_count; i++)
        r = dcp_state_add_shard(state, number, &tensor->shards[i]);
    return r;
}

int dcp_tree_to_state(dcp_tree *tree, dcp_state **out) {
    dcp_state *state = NULL;
    int r = dcp_state_new(&state);
    if (r == 0)
        r = dcp_tree_traverse(tree, DCP_INTO_MAPPINGS, add_to_state, state);
    if (r < 0)
        dcp_state_free(state);
    else
        *out = state;
    return r;
}

static int set_tensor(dcp_tree *tree, const dcp_state *state, const struct dcp_leaf *leaf,
                      const uint32_t *numbers, size_t count) {
    struct dcp_shard *shards = new_array(count, sizeof *shards);
    if (!shards)
        return error_memory(last_error());
    for (size_t i = 0; i < count; i++) {
        const struct held_shard *held = &state->held.at[numbers[i]];
        struct box box = layout_box(&state->layout, numbers[i]);
        shards[i] = (struct dcp_shard){held->data,   box.offset,
                                       box.extent,   state->strides.at + held->strides,
                                       held->memory, held->stream};
    }
    struct dcp_tensor tensor = {leaf->dtype, leaf->dims, leaf->shape, count, shards};
    int r = dcp_tree_set_tensor(tree, leaf->path, leaf->depth, &tensor);
    free(shards);
    return r;
}

int dcp_tree_set_state(dcp_tree *tree, const dcp_state *state) {
    struct leaf_index index = {0};
    int r = leaf_index_build(&index, &state->layout) ? 0 : error_memory(last_error());
    for (int number = 0; r == 0 && (size_t)number < state->layout.leaves.count; number++) {
        struct dcp_leaf leaf;
        struct dcp_value value;
        dcp_state_get_leaf(state, number, &leaf);
        if (leaf.dtype)
            r = set_tensor(tree, state, &leaf, index.shards + index.starts[number],
                           index.starts[number + 1] - index.starts[number]);
        else if ((r = dcp_state_get_encoded(state, number, &value)) == 0)
            r = dcp_tree_set_value(tree, leaf.path, leaf.depth, &value);
    }
    leaf_index_free(&index);
    return r;
}
