/* The functions of dcp.h that build a tree and look into it by path. */
#include "client/lib/state/tree.h"

#include "client/lib/base/library.h"
#include "client/lib/state/state.h"
#include "common/tensor/value.h"

static dcp_tree *node_new(enum dcp_tree_kind kind) {
    dcp_tree *node = calloc(1, sizeof *node);
    if (node)
        node->kind = kind;
    return node;
}

int dcp_tree_new(dcp_tree **out) {
    dcp_tree *tree = node_new(DCP_TREE_MAPPING);
    if (!tree)
        return error_memory(last_error());
    *out = tree;
    return 0;
}

void dcp_tree_free(dcp_tree *tree) {
    if (!tree)
        return;
    for (size_t i = 0; i < tree->children.count; i++)
        dcp_tree_free(tree->children.at[i]);
    vec_free(&tree->children);
    intern_free(&tree->keys);
    buffer_free(&tree->encoded);
    free((void *)tree->tensor.shards);
    free(tree->numbers);
    free(tree);
}

static enum dcp_tree_kind container_for(int key_kind) {
    return key_kind == KEY_LIST    ? DCP_TREE_LIST
           : key_kind == KEY_TUPLE ? DCP_TREE_TUPLE
           : key_kind == KEY_RANK  ? DCP_TREE_RANKS
                                   : DCP_TREE_MAPPING;
}

static bool is_sequence(const dcp_tree *node) {
    return node->kind == DCP_TREE_LIST || node->kind == DCP_TREE_TUPLE;
}

struct dcp_key tree_key(const dcp_tree *container, size_t child) {
    if (is_sequence(container))
        return (struct dcp_key){container->kind == DCP_TREE_LIST ? DCP_KEY_LIST : DCP_KEY_TUPLE,
                                NULL, (int64_t)child};
    struct span encoded = blobs_get(&container->keys.keys, child);
    struct key key = {0};
    path_next(&encoded, &key);
    return (struct dcp_key){(enum dcp_key_kind)key.kind, (const char *)key.name.data,
                            key.kind == KEY_NAME ? (int64_t)key.name.size : key.number};
}

/* Takes one key off the path, and returns the node's child with that key, or NULL. */
static dcp_tree **find_child(dcp_tree *node, struct span *rest) {
    struct span encoded = *rest;
    struct key key;
    if (!path_next(rest, &key) || node->kind != container_for((int)key.kind))
        return NULL;
    encoded.size -= rest->size;
    uint64_t child = is_sequence(node) ? (uint64_t)key.number : intern_find(&node->keys, encoded);
    return child < node->children.count ? &node->children.at[child] : NULL;
}

static dcp_tree *value_new(struct span encoded) {
    dcp_tree *node = node_new(DCP_TREE_VALUE);
    if (node)
        buffer_add(&node->encoded, encoded.data, encoded.size);
    if (node && !node->encoded.failed)
        return node;
    dcp_tree_free(node);
    return NULL;
}

/* Adds a child under an encoded key that the container does not have yet. Frees the child on
 * failure. */
static bool adopt(dcp_tree *container, struct span encoded, dcp_tree *child) {
    struct span rest = encoded;
    struct key key = {0};
    path_next(&rest, &key);
    size_t count = container->children.count;
    size_t place = is_sequence(container) ? (size_t)key.number : count;
    bool ok = child && vec_reserve(&container->children, place + 1 - count) &&
              (is_sequence(container) || intern_add(&container->keys, encoded, NULL) > 0);
    while (ok && container->children.count < place) {
        dcp_tree *none = value_new(span_of((const char[]){VALUE_NONE, 0}));
        ok = none;
        if (ok)
            container->children.at[container->children.count++] = none;
    }
    if (ok)
        container->children.at[container->children.count++] = child;
    else
        dcp_tree_free(child);
    return ok;
}

static bool is_none(const dcp_tree *node) {
    return node->kind == DCP_TREE_VALUE && *node->encoded.at == VALUE_NONE;
}

/* Wraps the leaf in a new container for each key of the path. Frees the leaf on failure. */
static dcp_tree *wrap(struct span path, dcp_tree *leaf) {
    struct span rest = path;
    struct key key;
    if (!leaf || !path_next(&rest, &key))
        return leaf;
    dcp_tree *child = wrap(rest, leaf), *container = node_new(container_for((int)key.kind));
    if (container && adopt(container, (struct span){path.data, path.size - rest.size}, child))
        return container;
    dcp_tree_free(container ? container : child);
    return NULL;
}

/* Takes ownership of the leaf, even on failure. */
static int place(dcp_tree *node, struct span path, dcp_tree *leaf, struct error *err) {
    for (struct span rest = path;;) {
        struct span key = rest;
        if (node->kind != container_for(*rest.data)) {
            dcp_tree_free(leaf);
            return error_set(
                err, -ENOTDIR,
                "'%s' cannot be set, since '%s' is a leaf or another kind of container",
                show_path(path).text,
                show_path((struct span){path.data, path.size - rest.size}).text);
        }
        dcp_tree **child = find_child(node, &rest);
        key.size -= rest.size;
        if (!child)
            return adopt(node, key, wrap(rest, leaf)) ? 0 : error_memory(err);
        if (!rest.size || is_none(*child)) {
            if (!(leaf = wrap(rest, leaf)))
                return error_memory(err);
            dcp_tree_free(*child);
            *child = leaf;
            return 0;
        }
        node = *child;
    }
}

/* Takes ownership of the leaf, which is NULL if memory has run out. */
static int set(dcp_tree *tree, const struct dcp_key *keys, size_t depth, dcp_tree *leaf,
               struct error *err) {
    /* A whole state must be a mapping, but a sub-tree may be a list. So the path is checked as if
     * it were below a key. */
    struct buffer path = {0};
    path_append(&path, &(struct key){KEY_NAME, span_of("tree"), 0});
    size_t start = path.count;
    int r = !leaf   ? error_memory(err)
            : depth ? state_encode_path(keys, depth, &path, err)
                    : error_set(err, -EINVAL, "a key path is empty");
    if (r == 0 && (r = path_check(buffer_span(&path), err)) == 0)
        r = place(tree, span_from(buffer_span(&path), start), leaf, err);
    else
        dcp_tree_free(leaf);
    buffer_free(&path);
    return r;
}

static const uint64_t *keep(uint64_t **room, const void *numbers, size_t count) {
    uint64_t *kept = *room;
    if (!numbers)
        return NULL;
    *room += count;
    return memcpy(kept, numbers, count * sizeof *kept);
}

static dcp_tree *tensor_new(const struct dcp_tensor *given) {
    dcp_tree *node = node_new(DCP_TREE_TENSOR);
    if (!node)
        return NULL;
    size_t dims = given->dims;
    struct dcp_shard *shards = new_array(given->shard_count, sizeof *shards);
    uint64_t *room = node->numbers =
        new_array(1 + 3 * given->shard_count, MAX(dims, 1) * sizeof *room);
    node->tensor = (struct dcp_tensor){given->dtype, dims, NULL, given->shard_count, shards};
    if (!shards || !room) {
        dcp_tree_free(node);
        return NULL;
    }
    node->tensor.shape = keep(&room, given->shape, dims);
    for (size_t i = 0; i < given->shard_count; i++) {
        shards[i] = given->shards[i];
        shards[i].offset = keep(&room, shards[i].offset, dims);
        shards[i].extent = keep(&room, shards[i].extent, dims);
        shards[i].strides = (const int64_t *)keep(&room, shards[i].strides, dims);
    }
    return node;
}

int dcp_tree_set_tensor(dcp_tree *tree, const struct dcp_key *path, size_t depth,
                        const struct dcp_tensor *tensor) {
    if (!dtype_get((unsigned)tensor->dtype) || tensor->dims > MAX_DIMS ||
        tensor->shard_count > MAX_SHARDS)
        return error_set(last_error(), -EINVAL, "a tensor needs a dtype, and at most %d dimensions",
                         MAX_DIMS);
    return set(tree, path, depth, tensor_new(tensor), last_error());
}

/* Takes one encoded value off `rest`, and turns its containers into nodes. A mapping with keys that
 * no path could name stays one value. */
static dcp_tree *expand(struct span *rest) {
    struct span whole = value_take(rest), items = whole;
    struct value_item item, name;
    value_next(&items, &item);
    if (item.tag != VALUE_LIST && item.tag != VALUE_TUPLE && item.tag != VALUE_MAPPING)
        return value_new(whole);
    struct key key = {item.tag == VALUE_LIST    ? KEY_LIST
                      : item.tag == VALUE_TUPLE ? KEY_TUPLE
                                                : KEY_NAME,
                      {0},
                      0};
    dcp_tree *node = node_new(container_for((int)key.kind));
    struct buffer encoded = {0};
    bool ok = node, plain = true;
    for (uint64_t i = 0; ok && i < item.count; i++) {
        key.number = (int64_t)i;
        if (item.tag == VALUE_MAPPING) {
            value_next(&items, &name);
            plain = name.tag == VALUE_INT || (name.tag == VALUE_STRING && is_utf8(name.bytes));
            key = (struct key){name.tag == VALUE_INT ? KEY_NUMBER : KEY_NAME, name.bytes,
                               name.integer};
        }
        buffer_truncate(&encoded, 0);
        path_append(&encoded, &key);
        ok = plain && !encoded.failed && adopt(node, buffer_span(&encoded), expand(&items));
    }
    buffer_free(&encoded);
    if (ok)
        return node;
    dcp_tree_free(node);
    return plain ? NULL : value_new(whole);
}

int dcp_tree_set_value(dcp_tree *tree, const struct dcp_key *path, size_t depth,
                       const struct dcp_value *value) {
    struct buffer encoded = {0};
    int r = state_encode_value(value, &encoded, last_error());
    struct span rest = buffer_span(&encoded);
    if (r == 0)
        r = set(tree, path, depth, expand(&rest), last_error());
    buffer_free(&encoded);
    return r;
}

dcp_tree *dcp_tree_get(dcp_tree *tree, const struct dcp_key *path, size_t depth) {
    struct buffer encoded = {0};
    if (state_encode_path(path, depth, &encoded, last_error()) < 0)
        tree = NULL;
    for (struct span rest = buffer_span(&encoded); tree && rest.size;) {
        dcp_tree **child = find_child(tree, &rest);
        tree = child ? *child : NULL;
    }
    buffer_free(&encoded);
    return tree;
}

enum dcp_tree_kind dcp_tree_kind(const dcp_tree *tree) {
    return tree->kind;
}

const struct dcp_tensor *dcp_tree_tensor(const dcp_tree *tree) {
    return tree->kind == DCP_TREE_TENSOR ? &tree->tensor : NULL;
}
