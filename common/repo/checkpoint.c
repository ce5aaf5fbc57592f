#include "common/repo/checkpoint.h"

#include "common/base/text.h"
#include "common/repo/marks.h"
#include "common/source/native.h"
#include "common/source/torch_dcp.h"

static enum file_role role_of(const char *name, struct checkpoint_id *tag) {
    if (shard_name_read(name, tag) != SHARD_NAME_NOT)
        return FILE_UNIQUE;
    return pin_of_mark(name).size || is_damage_mark(name) || strcmp(name, TORCH_DCP_METADATA) == 0
               ? FILE_COMPANION
               : FILE_FOREIGN;
}

static bool is_written_by_dcpd(struct store *store, const char *name) {
    struct checkpoint_id tag;
    if (strcmp(name, TORCH_DCP_METADATA) == 0)
        return native_find_marker(store, NULL) == METADATA_MARKER;
    return shard_name_read(name, &tag) != SHARD_NAME_UNTAGGED || native_has_mark(store, name);
}

static int read_names(struct store *store, struct intern *names, struct error *err) {
    struct buffer bytes = {0};
    struct opened_manifest manifest = {0};
    int r = native_read_manifest(store, &bytes, err);
    if (r == 0 && manifest_open(buffer_span(&bytes), &manifest, err) < 0)
        r = source_prefix_error(store, MANIFEST_NAME, err);
    for (size_t i = 0; r == 0 && i < blobs_count(&manifest.names); i++)
        if (intern_add(names, blobs_get(&manifest.names, i), NULL) < 0)
            r = error_memory(err);
    manifest_close(&manifest);
    buffer_free(&bytes);
    return r;
}

const struct folder_format checkpoint_format = {MANIFEST_NAME, role_of, is_written_by_dcpd,
                                                read_names};

static bool pack_manifest(struct checkpoint_id tag, const struct checkpoint_contents *contents,
                          struct buffer *out) {
    struct blobs names = {0};
    for (size_t first = 0, end; first < contents->file_count; first = end) {
        uint32_t rank = contents->files[first].rank;
        for (end = first; end < contents->file_count && contents->files[end].rank == rank;)
            end++;
        for (size_t i = first; i < end; i++)
            out->failed |= !blobs_add(
                &names, span_of(shard_name(tag, rank, contents->files[i].slot,
                                           (uint32_t)(i - first), (uint32_t)(end - first))
                                    .text));
    }
    Pb__Blobs names_message = blobs_to_message(&names);
    Pb__Files files = *contents->manifest.files;
    files.names = &names_message;
    struct manifest_parts parts = contents->manifest;
    parts.files = &files;
    manifest_pack(&parts, out);
    blobs_free(&names);
    return !out->failed;
}

static int marker_failed(const struct store *store, int code, struct error *err) {
    return error_system(err, code, "writing %s/" TORCH_DCP_METADATA, store->path);
}

/* The marker is put in place after the manifest, because it may replace the .metadata that makes an
 * earlier torch DCP checkpoint loadable. But it is uploaded first, so that a full disk fails the
 * whole save. */
static int publish_with_marker(struct commit *commit, struct span manifest, unsigned new_folders,
                               struct error *err) {
    struct store *store = commit->store;
    struct file_name temporary = unfinished_name(commit->tag, UNFINISHED_MARKER);
    struct upload_options options = {.name = TORCH_DCP_METADATA, .temporary_name = temporary.text};
    struct upload *marker = NULL;
    int r = commit_upload_companion(commit, manifest, &options, span_of(NATIVE_MARKER), &marker);
    if (r < 0)
        return marker_failed(store, r, err);
    r = commit_publish(commit, manifest, new_folders, err);
    if (r == 0) {
        if ((r = store->ops->finish(marker)) == 0 ||
            native_find_marker(store, NULL) == METADATA_MARKER)
            r = store->ops->sync(store, 0);
        r = r < 0 ? marker_failed(store, r, err) : 0;
    }
    upload_release(marker);
    if (r < 0)
        store_remove(store, temporary.text, NULL);
    return r;
}

/* Removes the files of a replaced torch DCP checkpoint, and old damage marks. PyTorch would fall
 * back on each rank's own metadata, since it cannot load dcpd's .metadata. */
static int remove_replaced_extras(const struct commit *commit, struct error *err) {
    bool removed = false;
    int r = 0;
    for (size_t i = 0; r == 0 && i < blobs_count(&commit->found); i++) {
        const char *name = listed_name(&commit->found, i);
        if (text_matches(name, "__#.metadata") || text_matches(name, "__#_#.distcp") ||
            is_damage_mark(name)) {
            r = remove_file(commit->store, name, NULL, err);
            removed = true;
        }
    }
    if (r == 0 && removed && (r = commit->store->ops->sync(commit->store, 0)) < 0)
        return error_system(err, r, "syncing %s", commit->store->path);
    return r;
}

/* Returns 1 if the mark is new. */
static int add_pin(struct store *store, const char *pin, struct error *err) {
    int r = store_create_mark(store, pin_mark(pin).text);
    return r == 0 || r == -EEXIST ? r == 0 : error_system(err, r, "pinning %s", store->path);
}

/* Removes the new pin after a failed commit, unless the checkpoint may be in place after all. */
static void take_pin_back(struct store *store, const struct checkpoint_contents *contents) {
    struct checkpoint_stamp stamp;
    struct error ignored;
    int r = native_stamp(store, &stamp, &ignored);
    if (r == -ENOENT || (r == 0 && !checkpoint_id_equal(stamp.id, contents->manifest.id)))
        store_remove(store, pin_mark(contents->pin).text, NULL);
}

int checkpoint_commit(struct commit *commit, const struct checkpoint_contents *contents,
                      struct error *err) {
    struct buffer manifest = {0};
    int r = pack_manifest(commit->tag, contents, &manifest) ? 0 : error_memory(err);
    if (r == 0 && contents->pin && *contents->pin)
        r = add_pin(commit->store, contents->pin, err);
    bool new_pin = r > 0;
    if (r >= 0)
        r = publish_with_marker(commit, buffer_span(&manifest), contents->new_folders, err);
    buffer_free(&manifest);
    if (r < 0 && new_pin)
        take_pin_back(commit->store, contents);
    if (r == 0)
        r = remove_replaced_extras(commit, err);
    if (r == 0)
        commit_remove_replaced(commit);
    return r;
}

int checkpoint_commit_snapshot(struct commit *commit, struct span manifest, struct error *err) {
    struct opened_manifest opened;
    int r = manifest_open(manifest, &opened, err);
    size_t count = r < 0 ? 0 : blobs_count(&opened.names);
    struct planned_file *files = new_array(count, sizeof *files);
    if (r == 0 && !files)
        r = error_memory(err);
    for (size_t i = 0; r == 0 && i < count; i++)
        if (!memory_name_read(show_text(blobs_get(&opened.names, i)).text, &files[i].rank,
                              &files[i].slot))
            r = error_set(err, -EBADMSG, "the manifest is not that of a snapshot");
    /* The root may be as new as the step's folder. */
    struct checkpoint_contents contents = {files, count, opened.parts, .new_folders = 2};
    if (r == 0)
        r = checkpoint_commit(commit, &contents, err);
    free(files);
    manifest_close(&opened);
    return r;
}

struct retirement {
    struct cleanup cleanup;
    struct checkpoint_id id;
    bool spare_readers;
};

/* The marker is removed first, so that no program takes a folder without a manifest for a finished
 * checkpoint. */
static int remove_manifest(const struct cleanup *cleanup, const char *guard, struct error *err) {
    const struct retirement *retirement = CONTAINER_OF(cleanup, struct retirement, cleanup);
    struct store *store = cleanup->store;
    struct checkpoint_stamp stamp;
    int r = native_stamp(store, &stamp, err);
    if (r < 0 || !checkpoint_id_equal(stamp.id, retirement->id))
        return r == -ENOENT ? 0 : r;
    struct object *manifest = NULL;
    if (retirement->spare_readers)
        r = store->ops->open(store, MANIFEST_NAME, READ_TO_REMOVE, &manifest);
    object_close(manifest);
    if (r == -EBUSY)
        return 0;
    r = is_written_by_dcpd(store, TORCH_DCP_METADATA)
            ? remove_file(store, TORCH_DCP_METADATA, guard, err)
            : 0;
    return r < 0 ? r : remove_file(store, MANIFEST_NAME, guard, err);
}

int checkpoint_retire(struct cleanup cleanup, struct checkpoint_id id, bool spare_readers,
                      struct error *err) {
    struct retirement retirement = {cleanup, id, spare_readers};
    retirement.cleanup.retire = remove_manifest;
    return cleanup_run(&retirement.cleanup, err);
}
