#include "common/repo/commit.h"

#include "common/base/machine.h"

static const struct root_lease *lease_of_commit(const struct commit *commit) {
    return commit->lease.generation ? &commit->lease : NULL;
}

static struct file_name unfinished_manifest(struct checkpoint_id tag, bool leased) {
    return unfinished_name(tag, leased ? UNFINISHED_LEASED_MANIFEST : UNFINISHED_MANIFEST);
}

int commit_check_store(struct store *store, struct error *err) {
    struct checkpoint_id tag = {random_u64(), 0};
    if (store->ops->probe(store, upload_name(tag, 0, 0).text, upload_name(tag, 0, 1).text) == 0)
        return 0;
    return error_set(err, -ENOTSUP,
                     "the file system of %s cannot rename files, which a commit needs; if it is a "
                     "mounted bucket, give its URL, as in s3://BUCKET/PREFIX",
                     store->path);
}

/* Removes old guards, and the unfinished manifests of earlier holders of the lease. A paused
 * process that wakes up must neither remove this save's manifest nor replace it with its own. An
 * earlier holder that begins a save later fails its own check of the lease. */
static int cancel_stale_changes(const struct commit *commit, struct error *err) {
    const struct root_lease *lease = lease_of_commit(commit);
    bool checked = !lease;
    int r = 0;
    for (size_t i = 0; r == 0 && i < blobs_count(&commit->found); i++) {
        const char *name = listed_name(&commit->found, i);
        struct checkpoint_id tag;
        enum unfinished_kind kind = unfinished_name_read(name, &tag);
        bool of_earlier_holder =
            lease && kind == UNFINISHED_LEASED_MANIFEST && tag.daemon != commit->tag.daemon;
        if (kind != UNFINISHED_GUARD && !of_earlier_holder)
            continue;
        if (!checked)
            checked = (r = lease_check(lease, err)) == 0;
        if (r == 0)
            r = remove_file(commit->store, name, NULL, err);
    }
    return r;
}

int commit_begin(struct store *store, const struct folder_format *format, struct checkpoint_id tag,
                 const struct root_lease *lease, struct commit **out, struct error *err) {
    struct commit *commit = malloc(sizeof *commit);
    if (!commit)
        return error_memory(err);
    *commit = (struct commit){.store = store_ref(store), .format = format, .tag = tag};
    if (lease)
        commit->lease =
            (struct root_lease){store_ref(lease->root), lease->holder, lease->generation};
    struct file_name temporary = unfinished_manifest(tag, lease);
    struct upload_options options = {.name = format->manifest, .temporary_name = temporary.text};
    int r = store->ops->create(store, &options, &commit->manifest);
    if (r < 0)
        error_format(err, r, 1, "creating a file in %s", store->path);
    if (r == 0)
        r = list_folder(store, &commit->found, err);
    if (r == 0)
        r = cancel_stale_changes(commit, err);
    if (r < 0)
        commit_free(commit);
    else
        *out = commit;
    return r;
}

int commit_check_begun(struct store *store, struct checkpoint_id tag, bool leased,
                       struct error *err) {
    struct object *object = NULL;
    int r = store_open(store, unfinished_manifest(tag, leased).text, 0, &object);
    object_close(object);
    if (r == -ENOENT)
        return error_set(err, r,
                         "the save that another node has begun is not in %s here: either that path "
                         "is not the same shared folder on every node, or something else removed "
                         "files or saved there meanwhile",
                         store->path);
    return r < 0 ? error_system(err, r, "looking into %s", store->path) : 0;
}

static bool has_manifest(const struct commit *commit) {
    struct object *object = NULL;
    int r = commit->store->ops->open(commit->store, commit->format->manifest, 0, &object);
    object_close(object);
    return r != -ENOENT;
}

static bool is_published(const struct commit *commit, struct span manifest) {
    struct buffer stored = {0};
    bool same = store_read(commit->store, commit->format->manifest, manifest.size + 1, &stored,
                           NULL) == 0 &&
                span_equal(buffer_span(&stored), manifest);
    buffer_free(&stored);
    return same;
}

static int explain_unpublished(const struct commit *commit, int code, struct error *err) {
    if (code != -ENOENT && code != -ESTALE)
        return error_system(err, code, "putting %s/%s in place", commit->store->path,
                            commit->format->manifest);
    return error_set(err, -ECANCELED,
                     "the save to %s was cancelled: another job saved there meanwhile or took over "
                     "its root, or its files were deleted; save again",
                     commit->store->path);
}

static int upload_manifest(struct commit *commit, struct span manifest) {
    int r = commit->store->ops->write(commit->manifest, manifest, 0);
    return r < 0 ? r : commit->store->ops->seal(commit->manifest);
}

struct manifest_task {
    struct commit *commit;
    struct span manifest;
};

/* After a failure here, commit_publish() tries again and reports the error. */
static void run_manifest_task(void *argument) {
    const struct manifest_task *task = argument;
    struct commit *commit = task->commit;
    commit->manifest_uploaded = upload_manifest(commit, task->manifest) == 0;
    if (commit->manifest_uploaded)
        commit->replaces = has_manifest(commit);
}

int commit_upload_companion(struct commit *commit, struct span manifest,
                            const struct upload_options *options, struct span bytes,
                            struct upload **out) {
    struct store *store = commit->store;
    struct manifest_task task = {commit, manifest};
    if (store->ops->start_task)
        store->ops->start_task(store, run_manifest_task, &task);
    int r = store_upload(store, options, bytes, out);
    store_wait_for_tasks(store);
    return r;
}

int commit_publish(struct commit *commit, struct span manifest, unsigned new_folders,
                   struct error *err) {
    struct store *store = commit->store;
    int r = commit->manifest_uploaded ? 0 : upload_manifest(commit, manifest);
    if (r < 0)
        return error_system(err, r, "writing %s/%s", store->path, commit->format->manifest);
    /* The manifest must not reach storage before the names that it lists. The parent is synced even
     * if the folder was there: an attempt that crashed may have made it. */
    if ((r = store->ops->sync(store, MAX(new_folders, 1))) < 0)
        return error_system(err, r, "syncing %s, or a folder above it", store->path);
    if (lease_of_commit(commit) && (r = lease_check(&commit->lease, err)) < 0)
        return r;
    if (!commit->manifest_uploaded)
        commit->replaces = has_manifest(commit);
    /* On NFS a rename that is reported as failed may have happened. */
    if ((r = store->ops->finish(commit->manifest)) < 0 && !is_published(commit, manifest))
        return explain_unpublished(commit, r, err);
    r = store->ops->sync(store, 0);
    return r < 0 ? error_system(err, r, "syncing %s", store->path) : 0;
}

/* Whether to cancel another save. This daemon's other saves are only waiting for their turn, and a
 * save that began after this one has priority. */
static bool is_overtaken(const void *context, const char *name, struct checkpoint_id tag,
                         enum unfinished_kind kind) {
    (void)kind;
    const struct commit *commit = context;
    return tag.daemon != commit->tag.daemon && listing_has(&commit->found, name);
}

static bool found_earlier_files(const struct commit *commit) {
    for (size_t i = 0; i < blobs_count(&commit->found); i++) {
        const char *name = listed_name(&commit->found, i);
        struct checkpoint_id tag;
        if ((unfinished_name_read(name, &tag) != UNFINISHED_NOT ||
             commit->format->role_of(name, &tag) != FILE_FOREIGN) &&
            !checkpoint_id_equal(tag, commit->tag))
            return true;
    }
    return false;
}

void commit_remove_replaced(const struct commit *commit) {
    /* The names of this save's finished uploads must be gone before the folder is listed. */
    store_wait_for_tasks(commit->store);
    struct error ignored;
    struct cleanup cleanup = {commit->store, commit->format, lease_of_commit(commit),
                              .cancels = is_overtaken, .context = commit};
    if (commit->replaces || found_earlier_files(commit))
        cleanup_run(&cleanup, &ignored);
}

struct cancelled_save {
    struct checkpoint_id tag;
    const struct intern *names;
};

static bool is_of_cancelled_save(const void *context, const char *name, struct checkpoint_id tag) {
    const struct cancelled_save *save = context;
    return save->names ? intern_find(save->names, span_of(name)) != NO_INDEX
                       : checkpoint_id_equal(tag, save->tag);
}

void commit_cancel(struct store *store, const struct folder_format *format,
                   struct checkpoint_id tag, const struct intern *names) {
    struct cancelled_save save = {tag, names};
    struct cleanup cleanup = {store, format, .considers = is_of_cancelled_save, .context = &save};
    struct error ignored;
    store_remove(store, unfinished_manifest(tag, false).text, NULL);
    store_remove(store, unfinished_manifest(tag, true).text, NULL);
    cleanup_run(&cleanup, &ignored);
}

void commit_free(struct commit *commit) {
    if (!commit)
        return;
    upload_release(commit->manifest);
    store_unref(commit->store);
    store_unref(commit->lease.root);
    blobs_free(&commit->found);
    free(commit);
}
