#include "common/tensor/layout_wire.h"

bool layout_to_message(const struct layout *layout, struct layout_message *message) {
    *message = (struct layout_message){PB__LAYOUT__INIT, PB__TREE__INIT,
                                       blobs_to_message(&layout->paths.keys), PB__SHARDS__INIT};
    Pb__Tree *tree = message->layout.tree = &message->tree;
    Pb__Shards *shards = message->layout.shards = &message->shards;

    tree->paths = &message->paths;
    tree->shapes = layout->shapes.at;
    tree->n_shapes = layout->shapes.count;
    tree->types.len = tree->dims.len = layout->leaves.count;
    tree->types.data = new_array(layout->leaves.count, 1);
    tree->dims.data = new_array(layout->leaves.count, 1);
    size_t numbers = 0;
    for (size_t i = 0; i < layout->shards.count; i++)
        numbers += 2 * (size_t)layout_box(layout, i).dims;
    shards->boxes = new_array(numbers, sizeof *shards->boxes);
    shards->n_leaves = shards->n_ranks = layout->shards.count;
    shards->leaves = new_array(layout->shards.count, sizeof *shards->leaves);
    shards->ranks = new_array(layout->shards.count, sizeof *shards->ranks);
    message->layout.frozen = new_array(layout->leaves.count, sizeof *message->layout.frozen);
    if (!message->layout.frozen || !tree->types.data || !tree->dims.data || !shards->leaves ||
        !shards->ranks || !shards->boxes)
        return false;

    for (size_t i = 0; i < layout->leaves.count; i++) {
        tree->types.data[i] = layout->leaves.at[i].type;
        tree->dims.data[i] = layout->leaves.at[i].dims;
        if (layout->leaves.at[i].frozen)
            message->layout.frozen[message->layout.n_frozen++] = (uint32_t)i;
    }
    for (size_t i = 0; i < layout->shards.count; i++) {
        shards->leaves[i] = layout->shards.at[i].leaf;
        shards->ranks[i] = layout->shards.at[i].rank;
        struct box box = layout_box(layout, i);
        memcpy(shards->boxes + shards->n_boxes, box.offset, 2 * sizeof *box.offset * box.dims);
        shards->n_boxes += 2 * (size_t)box.dims;
    }
    return true;
}

void layout_message_free(struct layout_message *message) {
    free(message->layout.frozen);
    free(message->tree.types.data);
    free(message->tree.dims.data);
    free(message->shards.leaves);
    free(message->shards.ranks);
    free(message->shards.boxes);
}

void layout_pack(const struct layout *layout, struct buffer *out) {
    struct layout_message message;
    if (layout_to_message(layout, &message))
        message_pack(&message.layout, out);
    else
        out->failed = true;
    layout_message_free(&message);
}

static int malformed(struct error *err) {
    return error_set(err, -EBADMSG, "a list of tensors or shards is malformed");
}

int layout_read_tree(struct layout *layout, const Pb__Tree *tree, struct error *err) {
    if (!tree)
        return 0;
    struct blobs paths;
    size_t count = tree->types.len, used = 0;
    if (!blobs_view(tree->paths, &paths) || blobs_count(&paths) != count || tree->dims.len != count)
        return malformed(err);
    if (layout_check_count(count, err) < 0)
        return error_code(err);
    for (size_t i = 0; i < count; i++) {
        unsigned dims = tree->dims.data[i];
        if (dims > tree->n_shapes - used)
            return malformed(err);
        uint32_t leaf;
        int r = layout_add_leaf(layout, blobs_get(&paths, i), tree->types.data[i], dims,
                                dims ? tree->shapes + used : NULL, &leaf, err);
        if (r <= 0)
            return r < 0 ? r : malformed(err);
        used += dims;
    }
    return used == tree->n_shapes ? 0 : malformed(err);
}

int layout_read_shards(struct layout *layout, const Pb__Shards *shards, struct error *err) {
    if (!shards)
        return 0;
    if (shards->n_ranks != shards->n_leaves)
        return malformed(err);
    if (!vec_reserve(&layout->shards, shards->n_leaves))
        return error_memory(err);
    static const uint64_t none[1];
    const uint64_t *numbers = shards->n_boxes ? shards->boxes : none;
    size_t left = shards->n_boxes;
    for (size_t i = 0; i < shards->n_leaves; i++) {
        if (shards->leaves[i] >= layout->leaves.count)
            return malformed(err);
        size_t dims = layout->leaves.at[shards->leaves[i]].dims;
        if (2 * dims > left)
            return malformed(err);
        int r = layout_add_shard(layout, shards->leaves[i], shards->ranks[i], numbers,
                                 numbers + dims, err);
        if (r < 0)
            return r;
        numbers += 2 * dims;
        left -= 2 * dims;
    }
    return left ? malformed(err) : 0;
}

int layout_unpack(struct layout *layout, struct span bytes, struct error *err) {
    Pb__Layout *message = message_unpack(&pb__layout__descriptor, bytes);
    if (!message)
        return errno == ENOMEM ? error_memory(err) : malformed(err);
    int r = layout_read_tree(layout, message->tree, err);
    if (r == 0)
        r = layout_read_shards(layout, message->shards, err);
    for (size_t i = 0; r == 0 && i < message->n_frozen; i++)
        if (message->frozen[i] < layout->leaves.count)
            layout->leaves.at[message->frozen[i]].frozen = true;
    message_free(message);
    return r;
}
