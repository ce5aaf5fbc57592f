#include "common/storage/retention.h"

#include <stdio.h>
#include <unistd.h>

#include "common/format/manifest.h"
#include "common/format/shard_file.h"
#include "common/source/native.h"
#include "common/storage/folder.h"

#define PIN_START "pin-"
#define PIN_END ".dcpd"

static struct file_name pin_name(const char *pin) {
    struct file_name name;
    snprintf(name.text, sizeof name.text, PIN_START "%.*s" PIN_END, PIN_MAX, pin);
    return name;
}

struct span retention_pin_of(const char *name) {
    struct span whole = span_of(name);
    if (!span_starts_with(whole, span_of(PIN_START)) || !span_ends_with(whole, PIN_END))
        return (struct span){0};
    whole.size -= strlen(PIN_END);
    return span_from(whole, strlen(PIN_START));
}

static bool is_pin_name(const char *name) {
    return retention_pin_of(name).size;
}

int retention_pin(const struct folder *folder, const char *pin, mode_t file_mode,
                  struct error *err) {
    int r = folder_write(folder, pin_name(pin).text, file_mode, (struct span){0});
    if (r == 0 || r == -EEXIST)
        return r == 0;
    return error_system(err, r, "pinning %s", folder->path);
}

void retention_unpin(const struct folder *folder, const char *pin) {
    folder->storage->remove(folder->descriptor, pin_name(pin).text);
}

int retention_hold(const struct folder *folder) {
    /* A remover has the lock for one rename only. */
    int r = folder->storage->lock_file ? -EAGAIN : -ENOTSUP;
    for (int tries = 0; r == -EAGAIN && tries < 1000; tries++) {
        if (tries)
            usleep(1000);
        r = folder->storage->lock_file(folder->descriptor, MANIFEST_NAME, 0, 0);
    }
    return r;
}

struct sweep {
    const struct folder *root;
    const struct retention *retention;
    struct intern pins; /* that a later step has */
    uint32_t kept;
};

/* A step's folder, and the names in it. */
struct visit {
    struct folder folder;
    struct blobs names;
};

static const char *name_at(const struct visit *visit, size_t index) {
    return (const char *)blobs_get(&visit->names, index).data;
}

static bool is_unfinished(const char *name) {
    uint64_t daemon;
    return classify_name(name, &daemon) == NAME_UNFINISHED;
}

static int remove_file(const struct visit *visit, const char *name, struct error *err) {
    int r = visit->folder.storage->remove(visit->folder.descriptor, name);
    return r < 0 && r != -ENOENT ? error_system(err, r, "removing %s/%s", visit->folder.path, name)
                                 : 0;
}

static int remove_unfinished(const struct visit *visit, struct error *err) {
    int r = 0;
    for (size_t i = 0; r == 0 && i < blobs_count(&visit->names); i++)
        if (is_unfinished(name_at(visit, i)))
            r = remove_file(visit, name_at(visit, i), err);
    return r;
}

/* Unfinished names go last: after a crash, they show that the rest is to go too. */
static int remove_ours(const struct visit *visit, struct error *err) {
    int r = 0;
    for (size_t i = 0; r == 0 && i < blobs_count(&visit->names); i++) {
        const char *name = name_at(visit, i);
        if (!is_unfinished(name) && (is_pin_name(name) || native_owns(&visit->folder, name)))
            r = remove_file(visit, name, err);
    }
    return r < 0 ? r : remove_unfinished(visit, err);
}

static int remove_checkpoint(const struct visit *visit, struct checkpoint_id id,
                             struct error *err) {
    const struct folder *folder = &visit->folder;
    struct file_name withdrawn = unfinished_name(id, 0, SLOT_MANIFEST);
    int lock = folder->storage->lock_file(folder->descriptor, MANIFEST_NAME, LOCK_ALONE, 0);
    if (lock == -EAGAIN)
        return 0;
    int r = lock < 0 ? lock
                     : folder->storage->rename(folder->descriptor, MANIFEST_NAME, withdrawn.text);
    if (lock >= 0)
        folder->storage->close(lock);
    /* Or power loss could bring the manifest back without its files. */
    if (r == 0)
        r = folder->storage->sync_folder(folder->descriptor, 0);
    if (r < 0)
        return error_system(err, r, "removing %s/" MANIFEST_NAME, folder->path);
    r = remove_ours(visit, err);
    return r < 0 ? r : remove_file(visit, withdrawn.text, err);
}

/* Returns whether the step has a pin, after removing the marks of pins that have moved on. */
static int settle_pins(struct sweep *sweep, const struct visit *visit, struct error *err) {
    bool pinned = false;
    for (size_t i = 0; i < blobs_count(&visit->names); i++) {
        const char *name = name_at(visit, i);
        if (!is_pin_name(name))
            continue;
        int added = intern_add(&sweep->pins, span_of(name), NULL);
        if (added < 0)
            return error_memory(err);
        if (!added && remove_file(visit, name, err) < 0)
            return error_code(err);
        pinned |= added;
    }
    return pinned;
}

/* Returns whether the folder is to go too. One that another has emptied is left to that other,
 * whose own rmdir would fail otherwise. */
static int tidy(struct sweep *sweep, const struct visit *visit, struct stored_step step,
                struct error *err) {
    const struct retention *retention = sweep->retention;
    if (step.kind == STEP_ABSENT) {
        /* Without a sign that a save was cut short, they may be files that the user wants. */
        bool cut_short = retention->keep;
        for (size_t i = 0; i < blobs_count(&visit->names); i++)
            cut_short |= is_unfinished(name_at(visit, i));
        if (!cut_short)
            return retention->at_start;
        return remove_ours(visit, err) < 0 ? error_code(err) : 1;
    }
    int pinned = settle_pins(sweep, visit, err);
    if (pinned < 0 || step.step == retention->below)
        return MIN(pinned, 0);
    bool stays = !retention->keep || sweep->kept <= retention->keep || pinned ||
                 (retention->keep_every && (uint64_t)step.step % retention->keep_every == 0);
    if (stays)
        return remove_unfinished(visit, err);
    return remove_checkpoint(visit, step.id, err) < 0 ? error_code(err) : 1;
}

static int visit_step(struct sweep *sweep, struct stored_step step, struct error *err) {
    const struct folder *root = sweep->root;
    struct visit visit = {0};
    int r = root_open_step(root, step.step, OPEN_NO_LINK, 0, &visit.folder, err);
    if (r == -ELOOP || r == -ENOTDIR || r == -ENOENT)
        return 0;
    if (r == 0 && (r = root->storage->list(visit.folder.descriptor, &visit.names)) < 0)
        r = error_system(err, r, "listing %s", visit.folder.path);
    if (r == 0)
        r = tidy(sweep, &visit, step, err);
    folder_free(&visit.folder);
    blobs_free(&visit.names);
    /* This fails unless the folder is empty. */
    if (r > 0)
        root->storage->remove_folder(root->descriptor, step_name(step.step).text);
    return MIN(r, 0);
}

static bool is_busy(const struct retention *retention, int64_t step) {
    for (size_t i = 0; retention->busy && i < retention->busy->count; i++)
        if (retention->busy->at[i] == (uint64_t)step)
            return true;
    return false;
}

int retention_apply(const struct folder *root, const struct retention *retention,
                    struct error *err) {
    struct sweep sweep = {root, retention, {.slots = NULL}, 0};
    vec_steps steps = {0};
    int listed = root_scan(root, &steps, err), r = listed;
    for (size_t i = steps.count; listed == 0 && i--;) {
        struct stored_step step = steps.at[i];
        if (step.step > retention->below || (step.kind != STEP_NATIVE && step.kind != STEP_ABSENT))
            continue;
        sweep.kept += step.kind == STEP_NATIVE;
        struct error failure;
        if (!is_busy(retention, step.step) && visit_step(&sweep, step, &failure) < 0 && r == 0)
            r = error_copy(err, &failure);
    }
    vec_free(&steps);
    intern_free(&sweep.pins);
    return r;
}
