#include <stdio.h>

#include "client/dcpctl/commands.h"
#include "client/dcpctl/output.h"
#include "common/tensor/value.h"

static uint32_t shard_count(const struct checkpoint_index *checkpoint_index, uint32_t leaf) {
    return checkpoint_index->index.starts[leaf + 1] - checkpoint_index->index.starts[leaf];
}

static const char *dtype_name(const struct layout *layout, uint32_t leaf) {
    return dtype_get(layout->leaves.at[leaf].type)->name;
}

static json_t *numbers_json(const uint64_t *numbers, size_t count) {
    json_t *array = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(array, json_integer((json_int_t)numbers[i]));
    return array;
}

static json_t *tensor_json(const struct checkpoint_index *checkpoint_index, uint32_t leaf) {
    const struct layout *layout = &checkpoint_index->layout;
    json_t *shards = json_array();
    for (uint32_t i = 0; i < shard_count(checkpoint_index, leaf); i++) {
        uint32_t shard = checkpoint_index->index.shards[checkpoint_index->index.starts[leaf] + i];
        const struct place *place = &checkpoint_index->places.at[shard];
        struct box box = layout_box(layout, shard);
        json_array_append_new(
            shards,
            json_pack("{so so si so sI}", "offset", numbers_json(box.offset, box.dims), "extent",
                      numbers_json(box.extent, box.dims), "rank", layout->shards.at[shard].rank,
                      "file", json_text(span_of(checkpoint_index->files.at[place->file].name)),
                      "file_offset", (json_int_t)place->offset));
    }
    return json_pack("{so ss so sI so}", "name",
                     json_text(blobs_get(&checkpoint_index->names, leaf)), "dtype",
                     dtype_name(layout, leaf), "shape",
                     numbers_json(layout_shape(layout, leaf), layout->leaves.at[leaf].dims),
                     "bytes", (json_int_t)layout_leaf_bytes(layout, leaf), "shards", shards);
}

static json_t *checkpoint_index_json(const struct checkpoint_index *checkpoint_index) {
    json_t *files = json_array(), *tensors = json_array(), *values = json_array();
    for (size_t i = 0; i < checkpoint_index->files.count; i++)
        json_array_append_new(files,
                              json_pack("{so sI}", "name",
                                        json_text(span_of(checkpoint_index->files.at[i].name)),
                                        "bytes", (json_int_t)checkpoint_index->files.at[i].size));
    for (uint32_t leaf = 0; leaf < checkpoint_index->layout.leaves.count; leaf++) {
        if (!layout_is_value(&checkpoint_index->layout, leaf)) {
            json_array_append_new(tensors, tensor_json(checkpoint_index, leaf));
            continue;
        }
        struct span value = checkpoint_index_value(checkpoint_index, leaf);
        json_array_append_new(
            values,
            json_pack("{so sI ss}", "name", json_text(blobs_get(&checkpoint_index->names, leaf)),
                      "bytes", (json_int_t)value.size, "shown", show_value(value).text));
    }
    return json_pack("{ss si ss si sb so so so}", "format", source_name(checkpoint_index->kind),
                     "format_version", checkpoint_index->version, "created",
                     show_date(checkpoint_index->created_ms).text, "world_size",
                     checkpoint_index->world_size, "shapes_inferred",
                     checkpoint_index->shapes_inferred, "files", files, "tensors", tensors,
                     "values", values);
}

static void print_tables(struct store *folder, const struct checkpoint_index *checkpoint_index) {
    const struct layout *layout = &checkpoint_index->layout;
    struct table tensors = TABLE("TENSOR", "DTYPE", "SHAPE", "SHARDS", "SIZE");
    struct table values = TABLE("VALUE", "CONTENT");
    size_t value_count = 0;
    uint64_t bytes = 0;
    for (uint32_t leaf = 0; leaf < layout->leaves.count; leaf++) {
        if (layout_is_value(layout, leaf)) {
            value_count++;
            table_text(&values, blobs_get(&checkpoint_index->names, leaf));
            table_cell(&values, "%s",
                       show_value(checkpoint_index_value(checkpoint_index, leaf)).text);
            continue;
        }
        bytes += layout_leaf_bytes(layout, leaf);
        table_text(&tensors, blobs_get(&checkpoint_index->names, leaf));
        table_cell(&tensors, "%s", dtype_name(layout, leaf));
        table_cell(&tensors, "%s",
                   show_numbers(layout_shape(layout, leaf), layout->leaves.at[leaf].dims).text);
        table_cell(&tensors, "%u", shard_count(checkpoint_index, leaf));
        table_cell(&tensors, "%s", show_size(layout_leaf_bytes(layout, leaf)).text);
    }
    printf("checkpoint: %s\n", folder->path);
    if (checkpoint_index->kind == SOURCE_NATIVE)
        printf("saved:      %s, world size %u, format version %u\n",
               show_date(checkpoint_index->created_ms).text, checkpoint_index->world_size,
               checkpoint_index->version);
    else
        printf("format:     %s\n", source_name(checkpoint_index->kind));
    if (checkpoint_index->shapes_inferred)
        puts("shapes:     inferred from the shards that are there, since the files record none");
    printf("contents:   %s; tensors: %zu, values: %zu, shard files: %zu\n", show_size(bytes).text,
           layout->leaves.count - value_count, value_count, checkpoint_index->files.count);
    struct table *tables[] = {&tensors, &values};
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        if (blobs_count(&tables[i]->cells) > tables[i]->columns) {
            putchar('\n');
            table_print(tables[i]);
        }
        blobs_free(&tables[i]->cells);
    }
}

int command_inspect(const struct arguments *arguments, struct store *folder,
                    const struct checkpoint_index *checkpoint_index, struct error *err) {
    if (arguments->json)
        return json_print(checkpoint_index_json(checkpoint_index), err);
    print_tables(folder, checkpoint_index);
    return 0;
}
