#include "common/format/checkpoint_index.h"

#include <stdio.h>

#include "common/tensor/tiling.h"
#include "common/tensor/tree_check.h"
#include "common/tensor/value.h"

struct checkpoint_index *checkpoint_index_new(void) {
    struct checkpoint_index *checkpoint_index = calloc(1, sizeof *checkpoint_index);
    if (checkpoint_index)
        atomic_init(&checkpoint_index->references, 1);
    return checkpoint_index;
}

struct checkpoint_index *checkpoint_index_ref(struct checkpoint_index *checkpoint_index) {
    atomic_fetch_add(&checkpoint_index->references, 1);
    return checkpoint_index;
}

void checkpoint_index_unref(struct checkpoint_index *checkpoint_index) {
    if (!checkpoint_index || atomic_fetch_sub(&checkpoint_index->references, 1) > 1)
        return;
    layout_free(&checkpoint_index->layout);
    vec_free(&checkpoint_index->places);
    vec_free(&checkpoint_index->archives);
    for (size_t i = 0; i < checkpoint_index->files.count; i++)
        free(checkpoint_index->files.at[i].name);
    vec_free(&checkpoint_index->files);
    vec_free(&checkpoint_index->checksums);
    blobs_free(&checkpoint_index->values);
    leaf_index_free(&checkpoint_index->index);
    blobs_free(&checkpoint_index->names);
    free(checkpoint_index->by_name);
    free(checkpoint_index);
}

int checkpoint_index_add_file(struct checkpoint_index *checkpoint_index, struct span name,
                              uint64_t size, struct error *err) {
    char *copy = strndup((const char *)name.data, name.size);
    if (copy && vec_push(&checkpoint_index->files, (struct stored_file){copy, size, NULL}))
        return 0;
    free(copy);
    return error_memory(err);
}

/* Returns the rank that wrote the file, as far as PyTorch's file names tell, or else 0. */
static uint32_t writer_of(const struct checkpoint_index *checkpoint_index, uint32_t file) {
    const char *name = checkpoint_index->files.at[file].name;
    unsigned long rank = 0;
    if (strncmp(name, "__", 2) == 0)
        rank = strtoul(name + 2, NULL, 10);
    else if (strncmp(name, "shard-", 6) == 0)
        rank = strtoul(name + 6, NULL, 10) - 1;
    return rank < MAX_RANKS ? (uint32_t)rank : 0;
}

int checkpoint_index_add_shard(struct checkpoint_index *checkpoint_index, uint32_t leaf,
                               struct box box, struct place place, struct error *err) {
    int r = layout_add_shard(&checkpoint_index->layout, leaf,
                             writer_of(checkpoint_index, place.file), box.offset, box.extent, err);
    return r == 0 && !vec_push(&checkpoint_index->places, place) ? error_memory(err) : r;
}

static int compare_names(const void *left, const void *right, void *names) {
    return span_compare(blobs_get(names, *(const uint32_t *)left),
                        blobs_get(names, *(const uint32_t *)right));
}

static bool index_names(struct checkpoint_index *checkpoint_index) {
    size_t count = checkpoint_index->layout.leaves.count;
    struct blobs *names = &checkpoint_index->names;
    checkpoint_index->by_name = new_array(count, sizeof *checkpoint_index->by_name);
    if (!checkpoint_index->by_name)
        return false;
    for (uint32_t leaf = 0; leaf < count; leaf++) {
        checkpoint_index->by_name[leaf] = leaf;
        path_dotted(layout_path(&checkpoint_index->layout, leaf), &names->bytes);
        if (!blobs_add(names, (struct span){0}))
            return false;
    }
    qsort_r(checkpoint_index->by_name, count, sizeof *checkpoint_index->by_name, compare_names,
            names);
    return true;
}

static bool place_is_sound(const struct checkpoint_index *checkpoint_index, size_t shard) {
    const struct place *place = &checkpoint_index->places.at[shard];
    if (layout_is_value(&checkpoint_index->layout, checkpoint_index->layout.shards.at[shard].leaf))
        return place->offset < blobs_count(&checkpoint_index->values) &&
               value_is_valid(blobs_get(&checkpoint_index->values, place->offset));
    if (place->file >= checkpoint_index->files.count)
        return false;
    /* An archive may hold a tensor subclass in fewer bytes, so its size is checked when it is
     * located. */
    uint64_t size = checkpoint_index->files.at[place->file].size;
    return place->offset <= size &&
           (checkpoint_index->locate ||
            layout_shard_bytes(&checkpoint_index->layout, shard) <= size - place->offset);
}

static int check_shards(const struct checkpoint_index *checkpoint_index, struct error *err) {
    const struct layout *layout = &checkpoint_index->layout;
    for (size_t shard = 0; shard < layout->shards.count; shard++)
        if (!place_is_sound(checkpoint_index, shard))
            return error_set(err, -EBADMSG, "'%s' is malformed or lies outside its file",
                             show_name(layout, layout->shards.at[shard].leaf).text);
    if (checkpoint_index->kind != SOURCE_NATIVE)
        return 0;
    vec_tiles tiles = {0};
    int r = 0;
    for (uint32_t leaf = 0; r == 0 && leaf < layout->leaves.count; leaf++)
        r = tiles_collect(&tiles, layout, &checkpoint_index->index, leaf)
                ? tiles_check(&tiles, layout, leaf, err)
                : error_memory(err);
    vec_free(&tiles);
    return r;
}

int checkpoint_index_finish(struct checkpoint_index *checkpoint_index, struct error *err) {
    bool *superseded = new_array(checkpoint_index->layout.leaves.count, sizeof *superseded);
    int r = superseded && leaf_index_build(&checkpoint_index->index, &checkpoint_index->layout) &&
                    index_names(checkpoint_index)
                ? tree_check(&checkpoint_index->layout, superseded, err)
                : error_memory(err);
    free(superseded);
    return r < 0 ? r : check_shards(checkpoint_index, err);
}

static struct span name_at(const struct checkpoint_index *checkpoint_index, size_t position) {
    return blobs_get(&checkpoint_index->names, checkpoint_index->by_name[position]);
}

/* Returns the first position in by_name whose name does not sort before `name`. */
static size_t position_of(const struct checkpoint_index *checkpoint_index, struct span name) {
    size_t low = 0, high = checkpoint_index->layout.leaves.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (span_compare(name_at(checkpoint_index, middle), name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Appends the leaves whose name is `name`, or with `as_prefix` starts with it. */
static bool add_named(const struct checkpoint_index *checkpoint_index, struct span name,
                      bool as_prefix, vec_u32 *leaves) {
    for (size_t at = position_of(checkpoint_index, name);
         at < checkpoint_index->layout.leaves.count; at++) {
        if (!(as_prefix ? span_starts_with : span_equal)(name_at(checkpoint_index, at), name))
            break;
        if (!vec_push(leaves, checkpoint_index->by_name[at]))
            return false;
    }
    return true;
}

uint32_t checkpoint_index_find_name(const struct checkpoint_index *checkpoint_index,
                                    struct span name) {
    size_t at = position_of(checkpoint_index, name), count = checkpoint_index->layout.leaves.count;
    bool only = at < count && span_equal(name_at(checkpoint_index, at), name) &&
                (at + 1 == count || !span_equal(name_at(checkpoint_index, at + 1), name));
    return only ? checkpoint_index->by_name[at] : NO_INDEX;
}

uint32_t checkpoint_index_find(const struct checkpoint_index *checkpoint_index, struct span path) {
    uint32_t leaf = intern_find(&checkpoint_index->layout.paths, path);
    if (leaf != NO_INDEX)
        return leaf;
    struct buffer name = {0}, unwrapped = {0};
    path_dotted(path, &name);
    name_unwrapped(buffer_span(&name), &unwrapped);
    if (!name.failed && !unwrapped.failed &&
        (leaf = checkpoint_index_find_name(checkpoint_index, buffer_span(&name))) == NO_INDEX)
        leaf = checkpoint_index_find_name(checkpoint_index, buffer_span(&unwrapped));
    buffer_free(&name);
    buffer_free(&unwrapped);
    return leaf;
}

bool checkpoint_index_select(const struct checkpoint_index *checkpoint_index, struct span key,
                             vec_u32 *leaves) {
    struct buffer prefix = {0};
    buffer_add(&prefix, key.data, key.size);
    buffer_add(&prefix, ".", 1);
    bool ok = !prefix.failed && add_named(checkpoint_index, key, false, leaves) &&
              add_named(checkpoint_index, buffer_span(&prefix), true, leaves);
    buffer_free(&prefix);
    return ok;
}

struct span checkpoint_index_value(const struct checkpoint_index *checkpoint_index, uint32_t leaf) {
    uint32_t shard = checkpoint_index->index.shards[checkpoint_index->index.starts[leaf]];
    return blobs_get(&checkpoint_index->values, checkpoint_index->places.at[shard].offset);
}

struct shown checkpoint_index_show_range(const struct checkpoint_index *checkpoint_index,
                                         uint32_t file, uint64_t begin, uint64_t end) {
    const struct layout *layout = &checkpoint_index->layout;
    struct shown names[2], shown = {"its header"};
    size_t count = 0;
    for (size_t shard = 0; shard < layout->shards.count; shard++) {
        const struct place *place = &checkpoint_index->places.at[shard];
        uint64_t bytes = layout_shard_bytes(layout, shard);
        if (bytes && place->file == file && place->offset < end && place->offset + bytes > begin &&
            count++ < COUNT_OF(names))
            names[count - 1] = show_name(layout, layout->shards.at[shard].leaf);
    }
    if (count == 1)
        snprintf(shown.text, sizeof shown.text, "tensor '%.200s'", names[0].text);
    else if (count == 2)
        snprintf(shown.text, sizeof shown.text, "tensors '%.100s' and '%.100s'", names[0].text,
                 names[1].text);
    else if (count > 2)
        snprintf(shown.text, sizeof shown.text, "tensors '%.100s', '%.100s' and %zu more",
                 names[0].text, names[1].text, count - 2);
    return shown;
}
