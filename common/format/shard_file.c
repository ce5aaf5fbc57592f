#include "common/format/shard_file.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    PAGE = 4096
};

/* A JSON string. `nested` escapes it once more, for a document that is itself inside a string. */
static void add_string(struct buffer *out, struct span text, bool nested) {
    const char *quote = nested ? "\\\"" : "\"";
    buffer_add(out, quote, strlen(quote));
    size_t plain = 0;
    for (size_t i = 0; i < text.size; i++) {
        uint8_t c = text.data[i];
        if (c < 0x20 || c == '"' || c == '\\') {
            buffer_add(out, text.data + plain, i - plain);
            buffer_print(out, "%s\\u%04x", nested ? "\\" : "", c);
            plain = i + 1;
        }
    }
    if (plain < text.size)
        buffer_add(out, text.data + plain, text.size - plain);
    buffer_add(out, quote, strlen(quote));
}

static void add_numbers(struct buffer *out, const uint64_t *numbers, size_t count) {
    buffer_add(out, "[", 1);
    for (size_t i = 0; i < count; i++)
        buffer_print(out, i ? ",%" PRIu64 : "%" PRIu64, numbers[i]);
    buffer_add(out, "]", 1);
}

static void build_header(struct buffer *out, const struct planned_shards *plan,
                         const uint32_t *shards, size_t count) {
    const struct layout *layout = plan->layout;
    struct buffer entries = {0}, dotted = {0};
    buffer_extend(out, sizeof(uint64_t));
    buffer_print(out, SHARD_FILE_MARK "\"1\",\"format\":\"pt\",\"DCP_VERSION\":\"1.0\","
                                      "\"DCP_SHARDING_INFO\":\"{");
    for (size_t i = 0; i < count; i++) {
        uint32_t leaf = layout->shards.at[shards[i]].leaf;
        struct span name = plan->names[leaf];
        if (!name.data) {
            buffer_truncate(&dotted, 0);
            path_dotted(layout_path(layout, leaf), &dotted);
            name = buffer_span(&dotted);
        }
        struct box box = layout_box(layout, shards[i]);
        uint64_t bytes = layout_shard_bytes(layout, shards[i]);
        uint64_t range[] = {plan->offsets[shards[i]], plan->offsets[shards[i]] + bytes};

        buffer_add(out, ",", i > 0);
        add_string(out, name, true);
        buffer_print(out, ":{\\\"saved_offsets\\\":");
        add_numbers(out, box.offset, box.dims);
        buffer_add(out, "}", 1);

        buffer_add(&entries, ",", 1);
        add_string(&entries, name, false);
        buffer_print(&entries, ":{\"dtype\":\"%s\",\"shape\":",
                     dtype_get(layout->leaves.at[leaf].type)->safetensors);
        /* The one stored shard of an empty tensor stands for all of it. */
        add_numbers(&entries, bytes ? box.extent : layout_shape(layout, leaf), box.dims);
        buffer_print(&entries, ",\"data_offsets\":");
        add_numbers(&entries, range, COUNT_OF(range));
        buffer_add(&entries, "}", 1);
    }
    buffer_print(out, "}\"}");
    buffer_add(out, entries.at, entries.count);
    buffer_add(out, "}", 1);
    buffer_print(out, "%*s", (int)(round_up(out->count, PAGE) - out->count), "");
    out->failed |= entries.failed || dotted.failed;
    if (!out->failed) {
        uint64_t length = out->count - sizeof length;
        memcpy(out->at, &length, sizeof length);
    }
    buffer_free(&entries);
    buffer_free(&dotted);
}

static bool add_file(struct rank_files *out, const struct planned_shards *plan,
                     const uint32_t *shards, size_t count, size_t first_shard) {
    if (!vec_push(&out->files, (struct shard_file){.slot = plan->slots[shards[0]]}))
        return false;
    struct shard_file *file = vec_last(&out->files);
    if (slot_is_safetensors(file->slot))
        build_header(&file->header, plan, shards, count);
    file->size = file->header.count;
    for (size_t i = 0; i < count; i++) {
        uint64_t bytes = layout_shard_bytes(plan->layout, shards[i]);
        uint64_t offset = file->header.count + plan->offsets[shards[i]];
        uint64_t piece[PIECE_HEAD_WORDS] = {shards[i] - first_shard, out->stream_size + offset, 0};
        if (bytes && !vec_append(&out->pieces, piece, COUNT_OF(piece)))
            return false;
        file->size = MAX(file->size, offset + bytes);
    }
    struct segment segment = {(uint32_t)out->files.count - 1, 0, out->stream_size, file->size};
    out->stream_size += round_up(file->size, BLOCK_SIZE_DEFAULT);
    return !file->header.failed && vec_push(&out->segments, segment);
}

static int compare_places(const void *left, const void *right, void *context) {
    const struct planned_shards *plan = context;
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    if (plan->slots[a] != plan->slots[b])
        return COMPARE(plan->slots[a], plan->slots[b]);
    return plan->offsets[a] != plan->offsets[b] ? COMPARE(plan->offsets[a], plan->offsets[b])
                                                : COMPARE(a, b);
}

static bool slot_suits(const struct planned_shards *plan, size_t shard) {
    const struct layout *layout = plan->layout;
    const struct dtype *dtype = dtype_get(layout->leaves.at[layout->shards.at[shard].leaf].type);
    return dtype && (dtype->safetensors || !slot_is_safetensors(plan->slots[shard])) &&
           plan->offsets[shard] < (uint64_t)1 << 56;
}

int rank_files_build(struct rank_files *out, const struct planned_shards *plan, size_t begin,
                     size_t end, struct error *err) {
    uint32_t *shards = new_array(end - begin, sizeof *shards);
    if (!shards)
        return error_memory(err);
    int r = 0;
    size_t count = 0;
    for (size_t shard = begin; shard < end; shard++) {
        if (plan->slots[shard] >= SLOT_MANIFEST)
            continue;
        shards[count++] = (uint32_t)shard;
        if (!slot_suits(plan, shard))
            r = error_set(err, -EBADMSG, "the coordinator's plan does not fit this node's layout");
    }
    qsort_r(shards, count, sizeof *shards, compare_places, (void *)plan);
    for (size_t first = 0, next; r == 0 && first < count; first = next) {
        for (next = first; next < count && plan->slots[shards[next]] == plan->slots[shards[first]];)
            next++;
        if (!add_file(out, plan, shards + first, next - first, begin))
            r = error_memory(err);
    }
    free(shards);
    return r;
}

void rank_files_free(struct rank_files *files) {
    for (size_t i = 0; i < files->files.count; i++)
        buffer_free(&files->files.at[i].header);
    vec_free(&files->files);
    vec_free(&files->segments);
    vec_free(&files->pieces);
}

struct file_name unfinished_name(struct checkpoint_id id, uint32_t rank, uint32_t slot) {
    struct file_name name;
    snprintf(name.text, sizeof name.text, ".dcpd-%016" PRIx64 "-%016" PRIx64 "-%u-%u.unfinished",
             id.daemon, id.save, rank, slot);
    return name;
}

struct file_name final_name(uint32_t rank, uint32_t slot, uint32_t index, uint32_t count,
                            const struct checkpoint_id *tag) {
    char suffix[32] = "";
    if (tag)
        snprintf(suffix, sizeof suffix, ".%016" PRIx64, tag->save);
    struct file_name name;
    snprintf(name.text, sizeof name.text, "shard-%05u-model-%05u-of-%05u%s.%s", rank + 1, index + 1,
             count, suffix, slot_is_safetensors(slot) ? "safetensors" : "dcpd");
    return name;
}

/* In a pattern, # stands for one or more digits and % for 16 hexadecimal ones. */
static bool matches(const char *name, const char *pattern) {
    for (; *pattern; pattern++) {
        size_t length = *name == *pattern;
        if (*pattern == '#')
            length = strspn(name, "0123456789");
        else if (*pattern == '%')
            length = strspn(name, "0123456789abcdef") == 16 ? 16 : 0;
        if (!length)
            return false;
        name += length;
    }
    return !*name;
}

enum name_kind classify_name(const char *name, uint64_t *daemon) {
    if (matches(name, ".dcpd-%-%-#-#.unfinished")) {
        *daemon = strtoull(name + strlen(".dcpd-"), NULL, 16);
        return NAME_UNFINISHED;
    }
    if (matches(name, "shard-#-model-#-of-#.%.safetensors") ||
        matches(name, "shard-#-model-#-of-#.%.dcpd") || matches(name, "shard-#-model-#-of-#.dcpd"))
        return NAME_OURS;
    return matches(name, "shard-#-model-#-of-#.safetensors") ? NAME_STOCK : NAME_FOREIGN;
}
