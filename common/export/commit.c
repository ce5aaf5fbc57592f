/* Putting an export's files in place. The index decides which files are the model. */
#include <inttypes.h>
#include <stdio.h>

#include "common/export/output.h"
#include "common/format/header.h"
#include "common/source/hub.h"

struct committer {
    const struct output *output;
    const struct folder *out;
    struct blobs before; /* the folder's names at the start */
    struct intern finals;
};

static size_t index_number(const struct output *output) {
    return output->files.count + blobs_count(&output->extras);
}

static struct file_name name_of(const struct output *output, uint32_t index, bool tagged) {
    char tag[32] = "";
    if (tagged)
        snprintf(tag, sizeof tag, ".%016" PRIx64, output->id.save);
    struct file_name name;
    snprintf(name.text, sizeof name.text, "model-%05u-of-%05u%s.safetensors", index,
             vec_last(&output->files)->index, tag);
    return name;
}

static int swap_index(const struct committer *committer, bool tagged) {
    const struct output *output = committer->output;
    const struct folder *out = committer->out;
    uint64_t size = 0;
    for (size_t i = 0; i < output->files.count; i++)
        size += output->files.at[i].size - output->files.at[i].header.count;
    struct buffer text = {0};
    buffer_print(&text,
                 "{\n  \"metadata\": {\n    \"total_size\": %" PRIu64 "\n  },\n  \"weight_map\": {",
                 size);
    for (size_t i = 0; i < output->tensors.count; i++) {
        const struct output_tensor *tensor = &output->tensors.at[i];
        buffer_print(&text, "%s\n    ", i ? "," : "");
        header_add_string(&text, blobs_get(&output->names.keys, tensor->name), false);
        buffer_print(&text, ": \"%s\"", name_of(output, tensor->index, tagged).text);
    }
    buffer_print(&text, "\n  }\n}\n");
    struct file_name unfinished = output_unfinished(output, index_number(output));
    int r = text.failed ? -ENOMEM
                        : folder_write(out, unfinished.text, output->mode, buffer_span(&text));
    buffer_free(&text);

    /* The index must not reach storage before the names that it lists. */
    if (r == 0)
        r = out->storage->sync_folder(out->descriptor, 0);
    if (r == 0)
        r = out->storage->rename(out->descriptor, unfinished.text, HUB_INDEX);
    return r < 0 ? r : out->storage->sync_folder(out->descriptor, 0);
}

static int rename_files(const struct committer *committer, bool tagged) {
    const struct output *output = committer->output;
    const struct folder *out = committer->out;
    size_t count = output->files.count;
    int r = 0;
    for (size_t i = 0; r == 0 && i < index_number(output); i++)
        r = out->storage->rename(out->descriptor, output_unfinished(output, i).text,
                                 i < count
                                     ? name_of(output, output->files.at[i].index, tagged).text
                                     : (const char *)blobs_get(&output->extras, i - count).data);
    return r;
}

/* Failures are ignored: the index names none of these, and the next export here tries again. */
static void remove_stale(const struct committer *committer) {
    for (size_t i = 0; i < blobs_count(&committer->before); i++) {
        const char *name = (const char *)blobs_get(&committer->before, i).data;
        uint64_t owner = 0;
        if (text_matches(name, "model-#-of-#.safetensors") ||
            text_matches(name, "model-#-of-#.%.safetensors") || strcmp(name, HUB_SINGLE) == 0 ||
            (classify_name(name, &owner) == NAME_UNFINISHED &&
             owner != committer->output->id.daemon))
            committer->out->storage->remove(committer->out->descriptor, name);
    }
}

/* The model is in place under tagged names, which it keeps where files can have only one. */
static int drop_tags(const struct committer *committer) {
    const struct output *output = committer->output;
    const struct folder *out = committer->out;
    size_t linked = 0;
    for (; linked < output->files.count; linked++) {
        uint32_t index = output->files.at[linked].index;
        if (out->storage->link(out->descriptor, name_of(output, index, true).text,
                               name_of(output, index, false).text) < 0)
            break;
    }
    bool all = linked == output->files.count;
    int r = all ? swap_index(committer, false) : 0;
    for (size_t i = 0; r == 0 && i < linked; i++)
        out->storage->remove(out->descriptor, name_of(output, output->files.at[i].index, all).text);
    return r;
}

static int publish(struct committer *committer) {
    const struct output *output = committer->output;
    const struct folder *out = committer->out;
    int r = out->storage->list(out->descriptor, &committer->before);
    for (size_t i = 0; r >= 0 && i < output->files.count; i++)
        r = intern_add(&committer->finals,
                       span_of(name_of(output, output->files.at[i].index, false).text), NULL);
    /* No file of the old model may be written over while the index names it. */
    bool tagged = false;
    for (size_t i = 0; i < blobs_count(&committer->before); i++)
        tagged |=
            intern_find(&committer->finals,
                        span_of((const char *)blobs_get(&committer->before, i).data)) != NO_INDEX;

    if (r >= 0)
        r = rename_files(committer, tagged);
    for (unsigned level = 1;
         r == 0 && level <= MIN(MAX(output->export->options->out->created, 1), 256); level++)
        r = out->storage->sync_folder(out->descriptor, level);
    if (r < 0 || (r = swap_index(committer, tagged)) < 0)
        return r;
    remove_stale(committer);
    r = tagged ? drop_tags(committer) : 0;
    /* Readers that ignore the index must not meet the old files again after a power loss. */
    return r < 0 ? r : out->storage->sync_folder(out->descriptor, 0);
}

int output_commit(const struct output *output, uint64_t lock_wait_ms, struct error *err) {
    struct committer committer = {.output = output, .out = &output->export->out};
    int lock = folder_lock(committer.out, lock_wait_ms, err);
    if (lock < 0)
        return lock;
    int r = publish(&committer);
    committer.out->storage->close(lock);
    blobs_free(&committer.before);
    intern_free(&committer.finals);
    return r < 0 ? error_system(err, r, "putting the export in place in %s", committer.out->path)
                 : 0;
}

void output_discard(const struct output *output) {
    const struct folder *out = &output->export->out;
    for (size_t i = 0; i <= index_number(output); i++)
        out->storage->remove(out->descriptor, output_unfinished(output, i).text);
}
