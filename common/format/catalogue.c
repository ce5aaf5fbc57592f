#include "common/format/catalogue.h"

#include <stdio.h>

#include "common/plan/tiling.h"
#include "common/state/tree_check.h"
#include "common/state/value.h"

struct catalogue *catalogue_new(void) {
    struct catalogue *catalogue = calloc(1, sizeof *catalogue);
    if (catalogue)
        atomic_init(&catalogue->references, 1);
    return catalogue;
}

struct catalogue *catalogue_ref(struct catalogue *catalogue) {
    atomic_fetch_add(&catalogue->references, 1);
    return catalogue;
}

void catalogue_unref(struct catalogue *catalogue) {
    if (!catalogue || atomic_fetch_sub(&catalogue->references, 1) > 1)
        return;
    layout_free(&catalogue->layout);
    vec_free(&catalogue->places);
    vec_free(&catalogue->archives);
    for (size_t i = 0; i < catalogue->files.count; i++)
        free(catalogue->files.at[i].name);
    vec_free(&catalogue->files);
    vec_free(&catalogue->checksums);
    blobs_free(&catalogue->values);
    leaf_index_free(&catalogue->index);
    blobs_free(&catalogue->names);
    free(catalogue->by_name);
    free(catalogue);
}

int catalogue_add_file(struct catalogue *catalogue, struct span name, uint64_t size,
                       struct error *err) {
    char *copy = strndup((const char *)name.data, name.size);
    if (copy && vec_push(&catalogue->files, (struct stored_file){copy, size, NULL}))
        return 0;
    free(copy);
    return error_memory(err);
}

/* As far as PyTorch's names for files tell. */
static uint32_t writer_of(const struct catalogue *catalogue, uint32_t file) {
    const char *name = catalogue->files.at[file].name;
    unsigned long rank = 0;
    if (strncmp(name, "__", 2) == 0)
        rank = strtoul(name + 2, NULL, 10);
    else if (strncmp(name, "shard-", 6) == 0)
        rank = strtoul(name + 6, NULL, 10) - 1;
    return rank < MAX_RANKS ? (uint32_t)rank : 0;
}

int catalogue_add_shard(struct catalogue *catalogue, uint32_t leaf, struct box box,
                        struct place place, struct error *err) {
    int r = layout_add_shard(&catalogue->layout, leaf, writer_of(catalogue, place.file), box.offset,
                             box.extent, err);
    return r == 0 && !vec_push(&catalogue->places, place) ? error_memory(err) : r;
}

static int compare_names(const void *left, const void *right, void *names) {
    return span_compare(blobs_get(names, *(const uint32_t *)left),
                        blobs_get(names, *(const uint32_t *)right));
}

static bool index_names(struct catalogue *catalogue) {
    size_t count = catalogue->layout.leaves.count;
    struct blobs *names = &catalogue->names;
    catalogue->by_name = new_array(count, sizeof *catalogue->by_name);
    if (!catalogue->by_name)
        return false;
    for (uint32_t leaf = 0; leaf < count; leaf++) {
        catalogue->by_name[leaf] = leaf;
        path_dotted(layout_path(&catalogue->layout, leaf), &names->bytes);
        if (!blobs_add(names, (struct span){0}))
            return false;
    }
    qsort_r(catalogue->by_name, count, sizeof *catalogue->by_name, compare_names, names);
    return true;
}

static bool place_is_sound(const struct catalogue *catalogue, size_t shard) {
    const struct place *place = &catalogue->places.at[shard];
    if (layout_is_value(&catalogue->layout, catalogue->layout.shards.at[shard].leaf))
        return place->offset < blobs_count(&catalogue->values) &&
               value_is_valid(blobs_get(&catalogue->values, place->offset));
    if (place->file >= catalogue->files.count)
        return false;
    /* An archive may hold a tensor subclass in fewer bytes. It is checked when it is located. */
    uint64_t size = catalogue->files.at[place->file].size;
    return place->offset <= size &&
           (catalogue->locate ||
            layout_shard_bytes(&catalogue->layout, shard) <= size - place->offset);
}

static int check_shards(const struct catalogue *catalogue, struct error *err) {
    const struct layout *layout = &catalogue->layout;
    for (size_t shard = 0; shard < layout->shards.count; shard++)
        if (!place_is_sound(catalogue, shard))
            return error_set(err, -EBADMSG, "'%s' is malformed or lies outside its file",
                             show_name(layout, layout->shards.at[shard].leaf).text);
    if (catalogue->kind != SOURCE_NATIVE)
        return 0;
    vec_tiles tiles = {0};
    int r = 0;
    for (uint32_t leaf = 0; r == 0 && leaf < layout->leaves.count; leaf++)
        r = tiles_collect(&tiles, layout, &catalogue->index, leaf)
                ? tiles_check(&tiles, layout, leaf, err)
                : error_memory(err);
    vec_free(&tiles);
    return r;
}

int catalogue_finish(struct catalogue *catalogue, struct error *err) {
    bool *superseded = new_array(catalogue->layout.leaves.count, sizeof *superseded);
    int r = superseded && leaf_index_build(&catalogue->index, &catalogue->layout) &&
                    index_names(catalogue)
                ? tree_check(&catalogue->layout, superseded, err)
                : error_memory(err);
    free(superseded);
    return r < 0 ? r : check_shards(catalogue, err);
}

static struct span name_at(const struct catalogue *catalogue, size_t position) {
    return blobs_get(&catalogue->names, catalogue->by_name[position]);
}

/* The first position whose name is not before `name`. */
static size_t position_of(const struct catalogue *catalogue, struct span name) {
    size_t low = 0, high = catalogue->layout.leaves.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (span_compare(name_at(catalogue, middle), name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Appends the leaves whose name is `name`, or with `as_prefix` starts with it. */
static bool add_named(const struct catalogue *catalogue, struct span name, bool as_prefix,
                      vec_u32 *leaves) {
    for (size_t at = position_of(catalogue, name); at < catalogue->layout.leaves.count; at++) {
        if (!(as_prefix ? span_starts_with : span_equal)(name_at(catalogue, at), name))
            break;
        if (!vec_push(leaves, catalogue->by_name[at]))
            return false;
    }
    return true;
}

uint32_t catalogue_find_name(const struct catalogue *catalogue, struct span name) {
    size_t at = position_of(catalogue, name), count = catalogue->layout.leaves.count;
    bool only = at < count && span_equal(name_at(catalogue, at), name) &&
                (at + 1 == count || !span_equal(name_at(catalogue, at + 1), name));
    return only ? catalogue->by_name[at] : NO_INDEX;
}

uint32_t catalogue_find(const struct catalogue *catalogue, struct span path) {
    uint32_t leaf = intern_find(&catalogue->layout.paths, path);
    if (leaf != NO_INDEX)
        return leaf;
    struct buffer name = {0}, unwrapped = {0};
    path_dotted(path, &name);
    name_unwrapped(buffer_span(&name), &unwrapped);
    if (!name.failed && !unwrapped.failed &&
        (leaf = catalogue_find_name(catalogue, buffer_span(&name))) == NO_INDEX)
        leaf = catalogue_find_name(catalogue, buffer_span(&unwrapped));
    buffer_free(&name);
    buffer_free(&unwrapped);
    return leaf;
}

bool catalogue_select(const struct catalogue *catalogue, struct span key, vec_u32 *leaves) {
    struct buffer prefix = {0};
    buffer_add(&prefix, key.data, key.size);
    buffer_add(&prefix, ".", 1);
    bool ok = !prefix.failed && add_named(catalogue, key, false, leaves) &&
              add_named(catalogue, buffer_span(&prefix), true, leaves);
    buffer_free(&prefix);
    return ok;
}

struct span catalogue_value(const struct catalogue *catalogue, uint32_t leaf) {
    uint32_t shard = catalogue->index.shards[catalogue->index.starts[leaf]];
    return blobs_get(&catalogue->values, catalogue->places.at[shard].offset);
}

struct shown catalogue_show_range(const struct catalogue *catalogue, uint32_t file, uint64_t begin,
                                  uint64_t end) {
    const struct layout *layout = &catalogue->layout;
    struct shown names[2], shown = {"its header"};
    size_t count = 0;
    for (size_t shard = 0; shard < layout->shards.count; shard++) {
        const struct place *place = &catalogue->places.at[shard];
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
