#include <stdio.h>

#include "client/dcpctl/commands.h"
#include "client/dcpctl/output.h"
#include "common/state/value.h"

static uint32_t shard_count(const struct catalogue *catalogue, uint32_t leaf) {
    return catalogue->index.starts[leaf + 1] - catalogue->index.starts[leaf];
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

static json_t *tensor_json(const struct catalogue *catalogue, uint32_t leaf) {
    const struct layout *layout = &catalogue->layout;
    json_t *shards = json_array();
    for (uint32_t i = 0; i < shard_count(catalogue, leaf); i++) {
        uint32_t shard = catalogue->index.shards[catalogue->index.starts[leaf] + i];
        const struct place *place = &catalogue->places.at[shard];
        struct box box = layout_box(layout, shard);
        json_array_append_new(
            shards,
            json_pack("{so so si so sI}", "offset", numbers_json(box.offset, box.dims), "extent",
                      numbers_json(box.extent, box.dims), "rank", layout->shards.at[shard].rank,
                      "file", json_text(span_of(catalogue->files.at[place->file].name)),
                      "file_offset", (json_int_t)place->offset));
    }
    return json_pack("{so ss so sI so}", "name", json_text(blobs_get(&catalogue->names, leaf)),
                     "dtype", dtype_name(layout, leaf), "shape",
                     numbers_json(layout_shape(layout, leaf), layout->leaves.at[leaf].dims),
                     "bytes", (json_int_t)layout_leaf_bytes(layout, leaf), "shards", shards);
}

static json_t *catalogue_json(const struct catalogue *catalogue) {
    json_t *files = json_array(), *tensors = json_array(), *values = json_array();
    for (size_t i = 0; i < catalogue->files.count; i++)
        json_array_append_new(files, json_pack("{so sI}", "name",
                                               json_text(span_of(catalogue->files.at[i].name)),
                                               "bytes", (json_int_t)catalogue->files.at[i].size));
    for (uint32_t leaf = 0; leaf < catalogue->layout.leaves.count; leaf++) {
        if (!layout_is_value(&catalogue->layout, leaf)) {
            json_array_append_new(tensors, tensor_json(catalogue, leaf));
            continue;
        }
        struct span value = catalogue_value(catalogue, leaf);
        json_array_append_new(
            values, json_pack("{so sI ss}", "name", json_text(blobs_get(&catalogue->names, leaf)),
                              "bytes", (json_int_t)value.size, "shown", show_value(value).text));
    }
    return json_pack("{ss si ss si so so so}", "format", source_name(catalogue->kind),
                     "format_version", catalogue->version, "created",
                     show_date(catalogue->created_ms).text, "world_size", catalogue->world_size,
                     "files", files, "tensors", tensors, "values", values);
}

static void print_tables(struct store *folder, const struct catalogue *catalogue) {
    const struct layout *layout = &catalogue->layout;
    struct table tensors = TABLE("TENSOR", "DTYPE", "SHAPE", "SHARDS", "SIZE");
    struct table values = TABLE("VALUE", "CONTENT");
    size_t value_count = 0;
    uint64_t bytes = 0;
    for (uint32_t leaf = 0; leaf < layout->leaves.count; leaf++) {
        if (layout_is_value(layout, leaf)) {
            value_count++;
            table_text(&values, blobs_get(&catalogue->names, leaf));
            table_cell(&values, "%s", show_value(catalogue_value(catalogue, leaf)).text);
            continue;
        }
        bytes += layout_leaf_bytes(layout, leaf);
        table_text(&tensors, blobs_get(&catalogue->names, leaf));
        table_cell(&tensors, "%s", dtype_name(layout, leaf));
        table_cell(&tensors, "%s",
                   show_numbers(layout_shape(layout, leaf), layout->leaves.at[leaf].dims).text);
        table_cell(&tensors, "%u", shard_count(catalogue, leaf));
        table_cell(&tensors, "%s", show_size(layout_leaf_bytes(layout, leaf)).text);
    }
    printf("checkpoint: %s\n", folder->path);
    if (catalogue->kind == SOURCE_NATIVE)
        printf("saved:      %s, world size %u, format version %u\n",
               show_date(catalogue->created_ms).text, catalogue->world_size, catalogue->version);
    else
        printf("format:     %s\n", source_name(catalogue->kind));
    printf("contents:   %s; tensors: %zu, values: %zu, shard files: %zu\n", show_size(bytes).text,
           layout->leaves.count - value_count, value_count, catalogue->files.count);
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
                    const struct catalogue *catalogue, struct error *err) {
    if (arguments->json)
        return json_print(catalogue_json(catalogue), err);
    print_tables(folder, catalogue);
    return 0;
}
