#include "common/storage/commit.h"

#include "common/base/machine.h"
#include "common/format/shard_file.h"
#include "common/source/native.h"

struct work {
    const struct commit *commit;
    const struct storage *storage;
    int folder;
    struct blobs before; /* the folder's names at the start */
    struct intern names; /* of the new files, in their order */
    size_t renamed;
};

static const char *name_before(const struct work *work, size_t index) {
    return (const char *)blobs_get(&work->before, index).data;
}

static struct file_name new_name(const struct work *work, size_t index) {
    struct file_name name = {0};
    struct span text = blobs_get(&work->names.keys, index);
    memcpy(name.text, text.data, text.size);
    return name;
}

static bool choose_names(struct work *work) {
    const struct commit *commit = work->commit;
    /* Only a folder without shard files gets the plain names: nothing is ever written over. */
    const struct checkpoint_id *tag = NULL;
    for (size_t i = 0; i < blobs_count(&work->before); i++)
        if (strncmp(name_before(work, i), "shard-", 6) == 0)
            tag = &commit->written_as;
    for (size_t first = 0, end; first < commit->file_count; first = end) {
        uint32_t rank = commit->files[first].rank;
        for (end = first; end < commit->file_count && commit->files[end].rank == rank;)
            end++;
        for (size_t i = first; i < end; i++) {
            struct file_name name = final_name(rank, commit->files[i].slot, (uint32_t)(i - first),
                                               (uint32_t)(end - first), tag);
            if (intern_add(&work->names, span_of(name.text), NULL) < 0)
                return false;
        }
    }
    return true;
}

static int write_manifest(const struct work *work, const char *name, struct error *err) {
    Pb__Blobs names = blobs_to_message(&work->names.keys);
    Pb__Files files = *work->commit->manifest.files;
    files.names = &names;
    struct manifest_parts parts = work->commit->manifest;
    parts.files = &files;
    struct buffer bytes = {0};
    manifest_pack(&parts, &bytes);

    int r = bytes.failed ? -ENOMEM
                         : folder_write(&work->commit->folder, name, work->commit->file_mode,
                                        buffer_span(&bytes));
    buffer_free(&bytes);
    return r < 0 ? error_system(err, r, "writing the manifest in %s", work->commit->folder.path)
                 : 0;
}

static int rename_files(struct work *work, struct error *err) {
    const struct commit *commit = work->commit;
    while (work->renamed < commit->file_count) {
        const struct planned_file *file = &commit->files[work->renamed];
        /* Counted first: on NFS a rename that is reported as failed may have happened. */
        struct file_name to = new_name(work, work->renamed++);
        int r = work->storage->rename(
            work->folder, unfinished_name(commit->written_as, file->rank, file->slot).text,
            to.text);
        if (r == -ENOENT)
            return error_set(err, r,
                             "the file that rank %u wrote is not in %s: either that path is not "
                             "the same shared folder on every node, or something else removed "
                             "files or saved there meanwhile",
                             file->rank, commit->folder.path);
        if (r < 0)
            return error_system(err, r, "renaming a file to %s/%s", commit->folder.path, to.text);
    }
    return 0;
}

static int sync_folders(const struct work *work, unsigned levels, struct error *err) {
    for (unsigned level = 0; level <= levels; level++) {
        int r = work->storage->sync_folder(work->folder, level);
        if (r < 0)
            return error_system(err, r, "syncing %s%s", level ? "a folder above " : "",
                                work->commit->folder.path);
    }
    return 0;
}

/* Sets *maybe_done if the new manifest may be in place, whatever the result. */
static int swap_manifest(const struct work *work, const char *name, bool *maybe_done,
                         struct error *err) {
    int r = work->storage->rename(work->folder, name, MANIFEST_NAME);
    *maybe_done = true;
    if (r == 0)
        return 0;
    struct checkpoint_stamp stamp;
    int found = native_stamp(&work->commit->folder, &stamp, err);
    if (found == 0 && checkpoint_id_equal(stamp.id, work->commit->manifest.id))
        return 0;
    *maybe_done = found < 0 && found != -ENOENT;
    return error_system(err, r, "renaming the manifest to %s/" MANIFEST_NAME,
                        work->commit->folder.path);
}

/* Failures are ignored: the checkpoint is whole, and the next commit here tries again. */
static void remove_stale(const struct work *work) {
    for (size_t i = 0; i < blobs_count(&work->before); i++) {
        const char *name = name_before(work, i);
        uint64_t daemon = 0;
        enum name_kind kind = classify_name(name, &daemon);
        /* This daemon's unfinished files belong to saves that are waiting for their turn. */
        if (kind == NAME_OURS ||
            (kind == NAME_UNFINISHED && daemon != work->commit->written_as.daemon) ||
            (kind == NAME_STOCK && native_has_mark(&work->commit->folder, name)))
            work->storage->remove(work->folder, name);
    }
}

static int publish(struct work *work, struct error *err) {
    const struct commit *commit = work->commit;
    int r = work->storage->list(work->folder, &work->before);
    if (r < 0)
        return error_system(err, r, "listing %s", commit->folder.path);
    if (!choose_names(work))
        return error_memory(err);

    struct file_name manifest = unfinished_name(commit->written_as, 0, SLOT_MANIFEST);
    bool maybe_done = false;
    r = write_manifest(work, manifest.text, err);
    if (r == 0)
        r = rename_files(work, err);
    /* The manifest must not reach storage before the names that it lists. The parent is synced even
     * if the folder was there: an attempt that crashed may have made it. */
    if (r == 0)
        r = sync_folders(work, MAX(commit->created_levels, 1), err);
    if (r == 0)
        r = swap_manifest(work, manifest.text, &maybe_done, err);
    /* Until this sync, power loss can bring back the old manifest, so its files must stay. */
    if (r == 0)
        r = sync_folders(work, 0, err);
    if (r == 0) {
        remove_stale(work);
        return 0;
    }
    work->storage->remove(work->folder, manifest.text);
    for (size_t i = 0; !maybe_done && i < work->renamed; i++)
        work->storage->remove(work->folder, new_name(work, i).text);
    return r;
}

int commit_check_rename(const struct folder *folder, struct error *err) {
    const struct storage *storage = folder->storage;
    struct checkpoint_id id = {random_u64(), 0};
    struct file_name from = unfinished_name(id, 0, 0), to = unfinished_name(id, 0, 1);
    int file = storage->open(folder->descriptor, from.text, OPEN_CREATE, 0600);
    if (file < 0)
        return 0;
    storage->close(file);
    int r = storage->rename(folder->descriptor, from.text, to.text);
    if (r < 0)
        storage->remove(folder->descriptor, from.text);
    storage->remove(folder->descriptor, to.text);
    if (r != -ENOSYS && r != -ENOTSUP && r != -EPERM && r != -EXDEV && r != -EINVAL)
        return 0;
    return error_set(err, -ENOTSUP,
                     "the file system of %s cannot rename files, which a commit needs; choose a "
                     "folder on another, and copy finished checkpoints to this one",
                     folder->path);
}

int commit_checkpoint(const struct commit *commit, struct error *err) {
    struct work work = {
        .commit = commit, .storage = commit->folder.storage, .folder = commit->folder.descriptor};
    int lock = folder_lock(&commit->folder, commit->lock_wait_ms, err);
    if (lock < 0)
        return lock;
    int r = publish(&work, err);
    work.storage->close(lock);
    blobs_free(&work.before);
    intern_free(&work.names);
    return r;
}

int commit_snapshot(struct commit commit, struct span manifest, struct error *err) {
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
    commit.files = files;
    commit.file_count = count;
    commit.manifest = opened.parts;
    if (r == 0)
        r = commit_checkpoint(&commit, err);
    free(files);
    manifest_close(&opened);
    return r;
}

void commit_abandon(const struct folder *folder, struct checkpoint_id written_as) {
    struct blobs names = {0};
    folder->storage->list(folder->descriptor, &names);
    for (size_t i = 0; i < blobs_count(&names); i++) {
        const char *name = (const char *)blobs_get(&names, i).data;
        if (is_unfinished_name_of(name, written_as))
            folder->storage->remove(folder->descriptor, name);
    }
    blobs_free(&names);
}
