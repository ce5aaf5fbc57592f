/* Puts an export's files in place. The index serves as the export's manifest: it decides which
 * files are the model. */
#include <inttypes.h>
#include <stdio.h>

#include "common/base/machine.h"
#include "common/export/output.h"
#include "common/format/header.h"
#include "common/source/huggingface.h"
#include "common/source/json.h"

#define STEM "model"
#define DIFFUSERS_INDEX DIFFUSERS_STEM ".safetensors.index.json"

static enum file_role role_under(const char *stem, const char *name, struct checkpoint_id *tag) {
    *tag = (struct checkpoint_id){0};
    if (strncmp(name, stem, strlen(stem)) != 0)
        return FILE_FOREIGN;
    const char *rest = name + strlen(stem);
    if (text_matches(rest, "-#-of-#.%%.safetensors")) {
        *tag = tag_before_ending(name, strlen(".safetensors"));
        return FILE_UNIQUE;
    }
    /* The exports of dcpd 0.3 have half a tag in their names. */
    if (text_matches(rest, "-#-of-#.%.safetensors"))
        return FILE_UNIQUE;
    return text_matches(rest, "-#-of-#.safetensors") || strcmp(rest, ".safetensors") == 0
               ? FILE_REUSED
               : FILE_FOREIGN;
}

static enum file_role role_of(const char *name, struct checkpoint_id *tag) {
    return role_under(STEM, name, tag);
}

/* An earlier export under transformers' names is removed too, since dcpd itself would prefer it
 * when loading. */
static enum file_role role_for_diffusers(const char *name, struct checkpoint_id *tag) {
    enum file_role role = role_under(DIFFUSERS_STEM, name, tag);
    return role != FILE_FOREIGN          ? role
           : strcmp(name, HF_INDEX) == 0 ? FILE_REUSED
                                         : role_of(name, tag);
}

static int read_index(struct store *store, const char *name, struct intern *names,
                      struct error *err) {
    json_t *index = NULL, *file;
    const char *tensor;
    int r = json_read_file(store, name, &index, err);
    json_object_foreach(json_object_get(index, "weight_map"), tensor, file) {
        if (json_is_string(file) && intern_add(names, span_of(json_string_value(file)), NULL) < 0)
            r = error_memory(err);
    }
    json_decref(index);
    return r;
}

static int read_names(struct store *store, struct intern *names, struct error *err) {
    return read_index(store, HF_INDEX, names, err);
}

static int read_names_for_diffusers(struct store *store, struct intern *names, struct error *err) {
    return read_index(store, DIFFUSERS_INDEX, names, err);
}

static const struct folder_format *format_of(const struct output *output) {
    static const struct folder_format usual = {HF_INDEX, role_of, NULL, read_names};
    static const struct folder_format for_diffusers = {DIFFUSERS_INDEX, role_for_diffusers, NULL,
                                                       read_names_for_diffusers};
    return output->for_diffusers ? &for_diffusers : &usual;
}

static struct file_name name_of(const struct output *output, uint32_t index, bool tagged) {
    struct file_name name;
    snprintf(name.text, sizeof name.text, "%s-%05u-of-%05u%s%s.safetensors",
             output->for_diffusers ? DIFFUSERS_STEM : STEM, index, vec_last(&output->files)->index,
             tagged ? "." : "", tagged ? tag_text(output->tag).text : "");
    return name;
}

static struct file_name file_name_of(const struct output *output, size_t file, bool tagged) {
    return name_of(output, output->files.at[file].index, tagged);
}

static int failed(const struct output *output, int code, struct error *err) {
    return error_system(err, code, "putting the export in place in %s", output->export->out->path);
}

int output_begin(struct output *output, struct error *err) {
    int r = commit_begin(output->export->out, format_of(output), output->tag, NULL, &output->commit,
                         err);
    /* No file of the old model may be written over while the index names it. */
    struct intern found = {0};
    for (size_t i = 0; r == 0 && i < blobs_count(&output->commit->found); i++)
        if (intern_add(&found, span_of(listed_name(&output->commit->found, i)), NULL) < 0)
            r = error_memory(err);
    for (size_t i = 0; r == 0 && i < output->files.count; i++)
        output->tagged |=
            intern_find(&found, span_of(file_name_of(output, i, false).text)) != NO_INDEX;
    intern_free(&found);
    return r;
}

int output_create_file(const struct output *output, size_t file, struct upload **out) {
    struct store *store = output->export->out;
    struct file_name name = file_name_of(output, file, output->tagged);
    struct file_name temporary = output_temporary_name(output, file);
    struct upload_options options = {name.text, temporary.text, output->files.at[file].size,
                                     .only_if_absent = !output->tagged};
    return store->ops->create(store, &options, out);
}

static int publish_index(const struct output *output, struct commit *commit, bool tagged,
                         struct error *err) {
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
    int r = text.failed ? error_memory(err)
                        : commit_publish(commit, buffer_span(&text),
                                         MIN(output->export->options->out->created, 256), err);
    buffer_free(&text);
    if (r == 0)
        commit_remove_replaced(commit);
    return r;
}

/* Records that this export has taken a name without a tag, unless `result` says that the name was
 * taken already. Such a name may be another export's, so a failed export removes only those that
 * were recorded. */
static int note_untagged(struct output *output, size_t file, int result) {
    if (result == -EEXIST)
        return result;
    int added =
        intern_add(&output->untagged, span_of(file_name_of(output, file, false).text), NULL);
    return result < 0 ? result : MIN(added, 0);
}

static void cancel(const struct output *output, struct checkpoint_id tag) {
    commit_cancel(output->export->out, format_of(output), tag, NULL);
    if (blobs_count(&output->untagged.keys))
        commit_cancel(output->export->out, format_of(output), tag, &output->untagged);
}

/* A second commit gives the model its usual names. If the store cannot copy, the tags stay. */
static int drop_tags(struct output *output, struct error *err) {
    struct store *store = output->export->out;
    struct checkpoint_id tag = {output->tag.daemon, random_u64()};
    struct commit *commit = NULL;
    int r = commit_begin(store, format_of(output), tag, NULL, &commit, err), copied = 0;
    for (size_t i = 0; r == 0 && copied == 0 && i < output->files.count; i++)
        copied = note_untagged(output, i,
                               store->ops->copy(store, file_name_of(output, i, true).text,
                                                file_name_of(output, i, false).text));
    if (r == 0 && copied == 0)
        r = publish_index(output, commit, false, err);
    commit_free(commit);
    if (r < 0 || copied < 0)
        cancel(output, tag);
    return r;
}

/* Removing the old files is best effort. But transformers prefers model.safetensors to any index,
 * so the export fails if that file remains. */
static int check_replaced(const struct output *output, struct error *err) {
    struct store *store = output->export->out;
    struct blobs names = {0};
    bool had = listing_has(&output->commit->found, HF_SINGLE);
    int r = had ? list_folder(store, &names, err) : 0;
    if (r == 0 && listing_has(&names, HF_SINGLE))
        r = error_set(err, -EEXIST,
                      "the export is in %s, but the old " HF_SINGLE " could not be removed, and "
                      "transformers would open that; remove it",
                      store->path);
    blobs_free(&names);
    return r;
}

int output_commit(struct output *output, struct error *err) {
    struct store *store = output->export->out;
    int r = 0;
    for (size_t i = 0; r == 0 && i < output->files.count; i++) {
        r = store->ops->finish(output->files.at[i].upload);
        r = output->tagged ? r : note_untagged(output, i, r);
    }
    if (r == -EEXIST || r == -ENOENT)
        return error_set(err, -ECANCELED,
                         "another export has written to %s meanwhile, or its files were deleted; "
                         "export again",
                         store->path);
    for (size_t i = 0; r == 0 && i < output->extras.count; i++)
        r = store->ops->finish(output->extras.at[i]);
    r = r < 0 ? failed(output, r, err) : publish_index(output, output->commit, output->tagged, err);
    if (r == 0 && output->tagged)
        r = drop_tags(output, err);
    /* Readers that ignore the index must not meet the old files again after a power loss. */
    if (r == 0 && (r = store->ops->sync(store, 0)) < 0)
        r = failed(output, r, err);
    return r < 0 ? r : check_replaced(output, err);
}

void output_release(struct output *output) {
    for (size_t i = 0; i < output->files.count; i++) {
        upload_release(output->files.at[i].upload);
        output->files.at[i].upload = NULL;
    }
    while (output->extras.count)
        upload_release(output->extras.at[--output->extras.count]);
    commit_free(output->commit);
    output->commit = NULL;
}

void output_discard(struct output *output) {
    output_release(output);
    cancel(output, output->tag);
}
