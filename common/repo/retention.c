#include "common/repo/retention.h"

#include "common/repo/checkpoint.h"
#include "common/repo/marks.h"

/* One pass over a root, from the newest step down. */
struct sweep {
    const struct root_lease *lease;
    const struct retention *retention;
    struct intern pins; /* the pins that later steps have */
    uint32_t whole;     /* how many later steps are whole */

    /* The current step. */
    struct stored_step step;
    struct store *folder;
    struct blobs names;
};

/* The holder's own saves are still in progress. Other saves are cancelled if a later step is
 * durable, or if they belong to an earlier lease. */
static bool cancels(const void *context, const char *name, struct checkpoint_id tag,
                    enum unfinished_kind kind) {
    (void)name;
    const struct sweep *sweep = context;
    const struct retention *retention = sweep->retention;
    if (kind == UNFINISHED_LEASED_MANIFEST && retention->at_start)
        return true;
    return tag.daemon != sweep->lease->holder.daemon &&
           (kind == UNFINISHED_LEASED_MANIFEST || sweep->whole);
}

static struct cleanup cleanup_of(const struct sweep *sweep) {
    return (struct cleanup){sweep->folder, &checkpoint_format, sweep->lease, .cancels = cancels,
                            .context = sweep};
}

/* Whether the folder has unfinished files, or the shard files of two saves. */
static bool has_leftovers(const struct blobs *names) {
    struct checkpoint_id first = {0}, tag;
    bool seen = false;
    for (size_t i = 0; i < blobs_count(names); i++) {
        if (unfinished_name_read(listed_name(names, i), &tag) != UNFINISHED_NOT)
            return true;
        if (shard_name_read(listed_name(names, i), &tag) == SHARD_NAME_NOT)
            continue;
        if (seen && !checkpoint_id_equal(tag, first))
            return true;
        first = tag;
        seen = true;
    }
    return false;
}

static int remove_leftovers(const struct sweep *sweep, struct error *err) {
    struct cleanup cleanup = cleanup_of(sweep);
    return has_leftovers(&sweep->names) ? cleanup_run(&cleanup, err) : 0;
}

/* Cleans up a step without a manifest. Returns whether to remove the folder too. A folder that the
 * user is emptying is left alone, since the user's own rmdir would fail otherwise. */
static int sweep_unfinished(const struct sweep *sweep, struct error *err) {
    const struct retention *retention = sweep->retention;
    /* Without a sign that a save was interrupted, the user may want these files. */
    if (!has_leftovers(&sweep->names) && !(retention->keep && sweep->whole))
        return retention->at_start;
    struct cleanup cleanup = cleanup_of(sweep);
    return cleanup_run(&cleanup, err) < 0 ? error_code(err) : 1;
}

static bool has_pin(const struct step_marks *marks, struct span pin) {
    for (size_t i = 0; i < blobs_count(&marks->pins); i++)
        if (span_equal(blobs_get(&marks->pins, i), pin))
            return true;
    return false;
}

static int remove_moved_pins(const struct sweep *sweep, const struct step_marks *marks,
                             struct error *err) {
    int r = 0;
    for (size_t i = 0; r == 0 && !marks->damaged && i < blobs_count(&sweep->names); i++) {
        const char *name = listed_name(&sweep->names, i);
        if (pin_of_mark(name).size && !has_pin(marks, pin_of_mark(name)) &&
            (r = lease_check(sweep->lease, err)) == 0)
            r = remove_file(sweep->folder, name, NULL, err);
    }
    return r;
}

static bool is_kept(const struct sweep *sweep, const struct step_marks *marks) {
    const struct retention *retention = sweep->retention;
    return !retention->keep || sweep->whole < retention->keep || blobs_count(&marks->pins) ||
           (retention->keep_every && (uint64_t)sweep->step.step % retention->keep_every == 0);
}

static bool is_busy(const struct retention *retention, int64_t step) {
    for (size_t i = 0; retention->busy && i < retention->busy->count; i++)
        if (retention->busy->at[i] == (uint64_t)step)
            return true;
    return false;
}

/* The writer of the newest step may have died between publishing it and syncing it. */
static int count_whole(struct sweep *sweep, struct error *err) {
    const struct retention *retention = sweep->retention;
    int r = retention->at_start && retention->keep && !sweep->whole
                ? sweep->folder->ops->sync(sweep->folder, 0)
                : 0;
    sweep->whole += r == 0;
    return r < 0 ? error_system(err, r, "syncing %s", sweep->folder->path) : 0;
}

/* Returns whether to remove the folder too. */
static int sweep_checkpoint(struct sweep *sweep, bool may_change, struct error *err) {
    struct step_marks marks;
    int r =
        step_marks_read(&marks, sweep->step, &sweep->names, &sweep->pins) ? 0 : error_memory(err);
    bool kept = is_kept(sweep, &marks);
    if (r == 0 && may_change && !kept)
        r = checkpoint_retire(cleanup_of(sweep), sweep->step.id, true, err);
    else if (r == 0 && may_change && (r = remove_moved_pins(sweep, &marks, err)) == 0)
        r = remove_leftovers(sweep, err);
    struct error unsynced;
    if (kept && !marks.damaged && count_whole(sweep, &unsynced) < 0 && r == 0)
        r = error_copy(err, &unsynced);
    blobs_free(&marks.pins);
    return r < 0 ? r : may_change && !kept;
}

static int sweep_step(struct sweep *sweep, struct error *err) {
    struct store *root = sweep->lease->root;
    int64_t step = sweep->step.step;
    bool may_change = !is_busy(sweep->retention, step);
    int r = root_open_step(root, step, FOLDER_NO_LINK, &sweep->folder, err);
    if (r == -ELOOP || r == -ENOTDIR) {
        /* A symbolic link counts as a step, but its target belongs to the user and is never
         * changed. */
        may_change = false;
        r = sweep->step.kind == STEP_NATIVE ? root_open_step(root, step, 0, &sweep->folder, err)
                                            : -ENOENT;
    }
    if (r == 0)
        r = list_folder(sweep->folder, &sweep->names, err);
    if (r == 0 && sweep->step.kind == STEP_ABSENT)
        r = may_change ? sweep_unfinished(sweep, err) : 0;
    else if (r == 0 && step > sweep->retention->up_to)
        r = may_change ? remove_leftovers(sweep, err) : 0;
    else if (r == 0)
        r = sweep_checkpoint(sweep, may_change, err);
    store_unref(sweep->folder);
    sweep->folder = NULL;
    blobs_free(&sweep->names);
    /* This fails unless the folder is empty. */
    if (r > 0)
        root->ops->remove_folder(root, step_name(step).text);
    return r == -ENOENT ? 0 : MIN(r, 0);
}

int retention_apply(const struct root_lease *lease, const struct retention *retention,
                    struct error *err) {
    struct sweep sweep = {.lease = lease, .retention = retention};
    vec_steps steps = {0};
    int listed = root_scan(lease->root, &steps, err), r = listed;
    for (size_t i = steps.count; listed == 0 && r != -ENOLCK && i--;) {
        sweep.step = steps.at[i];
        if ((sweep.step.step > retention->up_to && !retention->at_start) ||
            (sweep.step.kind != STEP_NATIVE && sweep.step.kind != STEP_ABSENT))
            continue;
        struct error failure;
        if (sweep_step(&sweep, &failure) < 0 && (r == 0 || failure.code == -ENOLCK))
            r = error_copy(err, &failure);
    }
    vec_free(&steps);
    intern_free(&sweep.pins);
    return r;
}
