#include "common/repo/cleanup.h"

#include "common/base/machine.h"
#include "common/base/text.h"

/* What one cleanup has found out. The steps are those in cleanup.h. */
struct cleanup_state {
    const struct cleanup *cleanup;
    struct blobs listed;      /* from step 1 */
    struct intern open_saves; /* from step 3: the tags of the saves that can still commit */
    struct intern named;      /* from step 4: the files that the manifest names */
    bool has_manifest;        /* from step 4 */
    struct file_name guard;   /* empty if there is no guard */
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

/* Returns the role of a finished file that may have to be removed, or else FILE_FOREIGN. */
static enum file_role role_of(const struct cleanup_state *state, const char *name,
                              struct checkpoint_id *tag) {
    const struct cleanup *cleanup = state->cleanup;
    enum file_role role = cleanup->format->role_of(name, tag);
    if (role == FILE_COMPANION && !cleanup->retire &&
        listing_has(&state->listed, cleanup->format->manifest))
        return FILE_FOREIGN;
    return role != FILE_FOREIGN && is_considered(cleanup, name, *tag) ? role : FILE_FOREIGN;
}

static int create_guard_if_needed(struct cleanup_state *state, struct error *err) {
    struct store *store = state->cleanup->store;
    bool needed = state->cleanup->retire;
    struct checkpoint_id tag;
    for (size_t i = 0; !needed && i < blobs_count(&state->listed); i++)
        needed = role_of(state, listed_name(&state->listed, i), &tag) >= FILE_REUSED;
    if (!needed)
        return 0;
    state->guard =
        unfinished_name((struct checkpoint_id){random_u64(), random_u64()}, UNFINISHED_GUARD);
    int r = store->ops->create_guard(store, state->guard.text);
    /* Go on without a guard. Removing files is the only way out of a full disk, on which no other
     * save can commit either. */
    if (r == -ENOSPC || r == -EDQUOT)
        *state->guard.text = '\0';
    else if (r < 0)
        return error_system(err, r, "preparing to remove files from %s", store->path);
    return 0;
}

static const char *guard_of(const struct cleanup_state *state) {
    return *state->guard.text ? state->guard.text : NULL;
}

static int cancel_saves(const struct cleanup_state *state, struct error *err) {
    const struct cleanup *cleanup = state->cleanup;
    int r = 0;
    for (size_t i = 0; r == 0 && cleanup->cancels && i < blobs_count(&state->listed); i++) {
        const char *name = listed_name(&state->listed, i);
        struct checkpoint_id tag;
        enum unfinished_kind kind = unfinished_name_read(name, &tag);
        if (is_unfinished_manifest(kind) && cleanup->cancels(cleanup->context, name, tag, kind))
            r = remove_file(cleanup->store, name, NULL, err);
    }
    return r;
}

static int find_open_saves(struct cleanup_state *state, struct error *err) {
    struct blobs names = {0};
    int r = list_folder(state->cleanup->store, &names, err);
    for (size_t i = 0; r == 0 && i < blobs_count(&names); i++) {
        struct checkpoint_id tag;
        if (is_unfinished_manifest(unfinished_name_read(listed_name(&names, i), &tag)) &&
            intern_add(&state->open_saves, checkpoint_id_span(&tag), NULL) < 0)
            r = error_memory(err);
    }
    blobs_free(&names);
    return r;
}

static bool is_open(const struct cleanup_state *state, struct checkpoint_id tag) {
    return intern_find(&state->open_saves, checkpoint_id_span(&tag)) != NO_INDEX;
}

static bool any_is_open(const struct cleanup_state *state) {
    return blobs_count(&state->open_saves.keys);
}

static int read_manifest(struct cleanup_state *state, struct error *err) {
    struct store *store = state->cleanup->store;
    int r = state->cleanup->format->read_names(store, &state->named, err);
    if (r < 0 && r != -ENOENT)
        return r;
    state->has_manifest = r == 0;
    r = store->ops->sync(store, 0);
    return r < 0 ? error_system(err, r, "syncing %s", store->path) : 0;
}

static bool is_unneeded(const struct cleanup_state *state, const char *name, enum file_role role,
                        struct checkpoint_id tag) {
    if (role == FILE_FOREIGN || (role == FILE_UNIQUE ? is_open(state, tag) : any_is_open(state)))
        return false;
    return role == FILE_COMPANION ? !state->has_manifest
                                  : intern_find(&state->named, span_of(name)) == NO_INDEX;
}

static int remove_finished(struct cleanup_state *state, struct error *err) {
    const struct cleanup *cleanup = state->cleanup;
    bool read = false;
    int r = 0;
    for (size_t i = 0; r == 0 && i < blobs_count(&state->listed); i++) {
        const char *name = listed_name(&state->listed, i);
        struct checkpoint_id tag;
        enum file_role role = role_of(state, name, &tag);
        if (role != FILE_FOREIGN && !read)
            read = (r = read_manifest(state, err)) == 0;
        if (r == 0 && is_unneeded(state, name, role, tag) &&
            (!cleanup->format->is_written_by_dcpd ||
             cleanup->format->is_written_by_dcpd(cleanup->store, name)))
            r = remove_file(cleanup->store, name, role == FILE_UNIQUE ? NULL : guard_of(state),
                            err);
    }
    return r;
}

/* Removes temporary files, which no manifest ever names. */
static int remove_unfinished(const struct cleanup_state *state, struct error *err) {
    int r = 0;
    for (size_t i = 0; r == 0 && i < blobs_count(&state->listed); i++) {
        const char *name = listed_name(&state->listed, i);
        struct checkpoint_id tag;
        enum unfinished_kind kind = unfinished_name_read(name, &tag);
        if (kind != UNFINISHED_NOT && !is_unfinished_manifest(kind) && !is_open(state, tag) &&
            is_considered(state->cleanup, name, tag))
            r = remove_file(state->cleanup->store, name, NULL, err);
    }
    return r;
}

int cleanup_run(const struct cleanup *cleanup, struct error *err) {
    struct cleanup_state state = {.cleanup = cleanup};
    int r = list_folder(cleanup->store, &state.listed, err);
    if (r == 0)
        r = create_guard_if_needed(&state, err);
    /* If the lease is still held now, everything listed is older than any successor, and a
     * successor's saves will see the guard. */
    if (r == 0 && cleanup->lease)
        r = lease_check(cleanup->lease, err);
    if (r == 0)
        r = cancel_saves(&state, err);
    if (r == 0)
        r = find_open_saves(&state, err);
    if (r == 0 && cleanup->retire && !any_is_open(&state))
        r = cleanup->retire(cleanup, guard_of(&state), err);
    struct error later;
    if (r == 0) {
        r = remove_finished(&state, err);
        if (remove_unfinished(&state, &later) < 0 && r == 0)
            r = error_copy(err, &later);
    }
    if (guard_of(&state))
        store_remove(cleanup->store, guard_of(&state), NULL);
    blobs_free(&state.listed);
    intern_free(&state.open_saves);
    intern_free(&state.named);
    return r;
}
