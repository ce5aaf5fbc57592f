#include "common/repo/cleanup.h"

#include "common/base/machine.h"
#include "common/base/text.h"

/* One run. The numbers are those of the steps in cleanup.h. */
struct proof {
    const struct cleanup *cleanup;
    struct blobs listed;      /* 1 */
    struct intern open_saves; /* 3: their tags */
    struct intern named;      /* 4 */
    bool has_manifest;        /* 4 */
    struct file_name guard;   /* empty without one */
};

int remove_file(struct store *store, const char *name, const char *guard, struct error *err) {
    int r = store_remove(store, name, guard);
    return r < 0
               ? error_system(err, r, "removing %s/%s", store->path, show_text(span_of(name)).text)
               : 0;
}

int list_folder(struct store *store, struct blobs *names, struct error *err) {
    int r = store_list(store, names);
    return r < 0 ? error_system(err, r, "listing %s", store->path) : 0;
}

static bool is_considered(const struct cleanup *cleanup, const char *name,
                          struct checkpoint_id tag) {
    return !cleanup->considers || cleanup->considers(cleanup->context, name, tag);
}

/* The role of a finished file that may have to go, or else FILE_FOREIGN. */
static enum file_role role_of(const struct proof *proof, const char *name,
                              struct checkpoint_id *tag) {
    const struct cleanup *cleanup = proof->cleanup;
    enum file_role role = cleanup->format->role_of(name, tag);
    if (role == FILE_COMPANION && !cleanup->retire &&
        listing_has(&proof->listed, cleanup->format->manifest))
        return FILE_FOREIGN;
    return role != FILE_FOREIGN && is_considered(cleanup, name, *tag) ? role : FILE_FOREIGN;
}

static int create_guard_if_needed(struct proof *proof, struct error *err) {
    struct store *store = proof->cleanup->store;
    bool needed = proof->cleanup->retire;
    struct checkpoint_id tag;
    for (size_t i = 0; !needed && i < blobs_count(&proof->listed); i++)
        needed = role_of(proof, listed_name(&proof->listed, i), &tag) >= FILE_REUSED;
    if (!needed)
        return 0;
    proof->guard =
        unfinished_name((struct checkpoint_id){random_u64(), random_u64()}, UNFINISHED_GUARD);
    int r = store->ops->create_guard(store, proof->guard.text);
    /* Removing is the only way out of a full disk, on which no other save can commit either. */
    if (r == -ENOSPC || r == -EDQUOT)
        *proof->guard.text = '\0';
    else if (r < 0)
        return error_system(err, r, "preparing to remove files from %s", store->path);
    return 0;
}

static const char *guard_of(const struct proof *proof) {
    return *proof->guard.text ? proof->guard.text : NULL;
}

static int cancel_saves(const struct proof *proof, struct error *err) {
    const struct cleanup *cleanup = proof->cleanup;
    int r = 0;
    for (size_t i = 0; r == 0 && cleanup->cancels && i < blobs_count(&proof->listed); i++) {
        const char *name = listed_name(&proof->listed, i);
        struct checkpoint_id tag;
        enum unfinished_kind kind = unfinished_name_read(name, &tag);
        if (is_unfinished_manifest(kind) && cleanup->cancels(cleanup->context, name, tag, kind))
            r = remove_file(cleanup->store, name, NULL, err);
    }
    return r;
}

static int find_open_saves(struct proof *proof, struct error *err) {
    struct blobs names = {0};
    int r = list_folder(proof->cleanup->store, &names, err);
    for (size_t i = 0; r == 0 && i < blobs_count(&names); i++) {
        struct checkpoint_id tag;
        if (is_unfinished_manifest(unfinished_name_read(listed_name(&names, i), &tag)) &&
            intern_add(&proof->open_saves, checkpoint_id_span(&tag), NULL) < 0)
            r = error_memory(err);
    }
    blobs_free(&names);
    return r;
}

static bool is_open(const struct proof *proof, struct checkpoint_id tag) {
    return intern_find(&proof->open_saves, checkpoint_id_span(&tag)) != NO_INDEX;
}

static bool any_is_open(const struct proof *proof) {
    return blobs_count(&proof->open_saves.keys);
}

static int read_manifest(struct proof *proof, struct error *err) {
    struct store *store = proof->cleanup->store;
    int r = proof->cleanup->format->read_names(store, &proof->named, err);
    if (r < 0 && r != -ENOENT)
        return r;
    proof->has_manifest = r == 0;
    r = store->ops->sync(store, 0);
    return r < 0 ? error_system(err, r, "syncing %s", store->path) : 0;
}

static bool is_unneeded(const struct proof *proof, const char *name, enum file_role role,
                        struct checkpoint_id tag) {
    if (role == FILE_FOREIGN || (role == FILE_UNIQUE ? is_open(proof, tag) : any_is_open(proof)))
        return false;
    return role == FILE_COMPANION ? !proof->has_manifest
                                  : intern_find(&proof->named, span_of(name)) == NO_INDEX;
}

static int remove_finished(struct proof *proof, struct error *err) {
    const struct cleanup *cleanup = proof->cleanup;
    bool read = false;
    int r = 0;
    for (size_t i = 0; r == 0 && i < blobs_count(&proof->listed); i++) {
        const char *name = listed_name(&proof->listed, i);
        struct checkpoint_id tag;
        enum file_role role = role_of(proof, name, &tag);
        if (role != FILE_FOREIGN && !read)
            read = (r = read_manifest(proof, err)) == 0;
        if (r == 0 && is_unneeded(proof, name, role, tag) &&
            (!cleanup->format->is_ours || cleanup->format->is_ours(cleanup->store, name)))
            r = remove_file(cleanup->store, name, role == FILE_UNIQUE ? NULL : guard_of(proof),
                            err);
    }
    return r;
}

/* No manifest ever names these. */
static int remove_unfinished(const struct proof *proof, struct error *err) {
    int r = 0;
    for (size_t i = 0; r == 0 && i < blobs_count(&proof->listed); i++) {
        const char *name = listed_name(&proof->listed, i);
        struct checkpoint_id tag;
        enum unfinished_kind kind = unfinished_name_read(name, &tag);
        if (kind != UNFINISHED_NOT && !is_unfinished_manifest(kind) && !is_open(proof, tag) &&
            is_considered(proof->cleanup, name, tag))
            r = remove_file(proof->cleanup->store, name, NULL, err);
    }
    return r;
}

int cleanup_run(const struct cleanup *cleanup, struct error *err) {
    struct proof proof = {.cleanup = cleanup};
    int r = list_folder(cleanup->store, &proof.listed, err);
    if (r == 0)
        r = create_guard_if_needed(&proof, err);
    /* So all that was listed is older than any successor, whose saves will see the guard. */
    if (r == 0 && cleanup->lease)
        r = lease_check(cleanup->lease, err);
    if (r == 0)
        r = cancel_saves(&proof, err);
    if (r == 0)
        r = find_open_saves(&proof, err);
    if (r == 0 && cleanup->retire && !any_is_open(&proof))
        r = cleanup->retire(cleanup, guard_of(&proof), err);
    struct error later;
    if (r == 0) {
        r = remove_finished(&proof, err);
        if (remove_unfinished(&proof, &later) < 0 && r == 0)
            r = error_copy(err, &later);
    }
    if (guard_of(&proof))
        store_remove(cleanup->store, guard_of(&proof), NULL);
    blobs_free(&proof.listed);
    intern_free(&proof.open_saves);
    intern_free(&proof.named);
    return r;
}
