#include "common/repo/root.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/machine.h"
#include "common/repo/cleanup.h"
#include "common/repo/marks.h"
#include "common/source/native.h"

enum {
    ID_SIZE = 17 /* in hexadecimal, with a line end */
};

int root_open_step(struct store *root, int64_t step, unsigned flags, struct store **out,
                   struct error *err) {
    struct step_name name = step_name(step);
    int r = store_open_folder(root, name.text, flags, out);
    return r < 0 ? error_system(err, r, "opening %s/%s", root->path, name.text) : 0;
}

struct stored_step root_look(struct store *root, int64_t step) {
    struct stored_step found = {.step = step, .kind = STEP_NATIVE};
    struct store *folder = NULL;
    struct checkpoint_stamp stamp = {0};
    struct error ignored;
    int r = root_open_step(root, step, 0, &folder, &ignored);
    if (r == 0 && (r = native_stamp(folder, &stamp, &ignored)) == -ENOENT) {
        /* The id is made of the size and time of .metadata. Its contents would make a better id,
         * but they may be large, and a root may have many steps. */
        struct object_status status = {0};
        int metadata = native_find_marker(folder, &status);
        r = metadata == METADATA_OF_PYTORCH ? 0 : metadata == METADATA_MARKER ? -ENOENT : metadata;
        stamp.id = (struct checkpoint_id){status.size, status.modified_ns};
        found.kind = STEP_TORCH_DCP;
    }
    store_unref(folder);
    if (r == 0)
        found.id = stamp.id;
    else
        found.kind = r == -ENOENT || r == -ENOTDIR ? STEP_ABSENT : STEP_UNREADABLE;
    return found;
}

static int compare_steps(const void *left, const void *right) {
    const struct stored_step *a = left, *b = right;
    return COMPARE(a->step, b->step);
}

static int list_steps(struct store *root, vec_steps *steps, struct error *err) {
    struct blobs names = {0};
    int r = list_folder(root, &names, err);
    steps->count = 0;
    for (size_t i = 0; r == 0 && i < blobs_count(&names); i++) {
        int64_t step = step_of_name(listed_name(&names, i));
        if (step >= 0 && !vec_push(steps, (struct stored_step){.step = step}))
            r = error_memory(err);
    }
    blobs_free(&names);
    if (steps->count)
        qsort(steps->at, steps->count, sizeof *steps->at, compare_steps);
    return r;
}

static bool same_steps(const vec_steps *a, const vec_steps *b) {
    bool same = a->count == b->count;
    for (size_t i = 0; same && i < a->count; i++)
        same = a->at[i].step == b->at[i].step;
    return same;
}

/* A running job commits a step and then removes an older one, so a scan can miss both. Going
 * upwards misses a step only if its folder is newer than the listing. So a scan that finds nothing
 * counts only if the listing is still the same. */
int root_scan(struct store *root, vec_steps *steps, struct error *err) {
    vec_steps again = {0};
    int r = list_steps(root, steps, err);
    while (r == 0) {
        for (size_t i = 0; i < steps->count; i++)
            steps->at[i] = root_look(root, steps->at[i].step);
        if (!steps->count || steps_newest(steps, INT64_MAX).step >= 0 ||
            (r = list_steps(root, &again, err)) < 0 || same_steps(steps, &again))
            break;
        vec_steps earlier = *steps;
        *steps = again;
        again = earlier;
    }
    vec_free(&again);
    return r;
}

struct stored_step steps_newest(const vec_steps *steps, int64_t step) {
    for (size_t i = steps->count; i--;)
        if (steps->at[i].step <= step && steps->at[i].kind != STEP_ABSENT)
            return steps->at[i];
    return (struct stored_step){.step = -1};
}

bool step_marks_read(struct step_marks *marks, struct stored_step step, const struct blobs *names,
                     struct intern *taken) {
    *marks = (struct step_marks){.damaged = listing_has(names, damage_mark(step.id).text)};
    /* A damaged step takes no pin from a whole one. */
    for (size_t i = 0; !marks->damaged && i < blobs_count(names); i++) {
        struct span pin = pin_of_mark(listed_name(names, i));
        int added = pin.size ? intern_add(taken, pin, NULL) : 0;
        if (added < 0 || (added && !blobs_add(&marks->pins, pin)))
            return false;
    }
    return true;
}

int root_find_pin(struct store *root, const vec_steps *steps, const char *pin, int64_t *found,
                  struct error *err) {
    struct intern taken = {0};
    int r = 0;
    *found = -1;
    for (size_t i = steps->count; r == 0 && *found < 0 && i--;) {
        if (steps->at[i].kind == STEP_ABSENT)
            continue;
        struct store *folder = NULL;
        struct blobs names = {0};
        struct step_marks marks = {0};
        if ((r = root_open_step(root, steps->at[i].step, 0, &folder, err)) == 0 &&
            (r = list_folder(folder, &names, err)) == 0 &&
            !step_marks_read(&marks, steps->at[i], &names, &taken))
            r = error_memory(err);
        if (intern_find(&taken, span_of(pin)) != NO_INDEX)
            *found = steps->at[i].step;
        r = r == -ENOENT ? 0 : r;
        blobs_free(&marks.pins);
        blobs_free(&names);
        store_unref(folder);
    }
    intern_free(&taken);
    return r;
}

int root_list_committed(struct store *root, const char *pin, vec_u64 *steps, struct error *err) {
    vec_steps stored = {0};
    int64_t pinned = -1;
    int r = root_scan(root, &stored, err);
    if (r == 0 && pin)
        r = root_find_pin(root, &stored, pin, &pinned, err);
    for (size_t i = 0; r == 0 && i < stored.count; i++)
        if (stored.at[i].kind != STEP_ABSENT && (!pin || stored.at[i].step == pinned) &&
            !vec_push(steps, (uint64_t)stored.at[i].step))
            r = error_memory(err);
    vec_free(&stored);
    return r;
}

int root_mark_damaged(struct store *root, int64_t step, struct checkpoint_id id,
                      struct error *err) {
    struct store *folder = NULL;
    int r = store_open_folder(root, step_name(step).text, FOLDER_NO_LINK, &folder);
    if (r == 0 && ((r = store_create_mark(folder, damage_mark(id).text)) == 0 || r == -EEXIST))
        r = folder->ops->sync(folder, 0);
    store_unref(folder);
    return r == 0 || r == -ENOENT || r == -ELOOP || r == -ENOTDIR
               ? 0
               : error_system(err, r, "marking %s/%s as damaged", root->path, step_name(step).text);
}

int root_read_id(struct store *root, uint64_t *id, struct error *err) {
    struct buffer text = {0};
    int r = store_read(root, ROOT_FILE, ID_SIZE, &text, NULL);
    *id = r == 0 ? strtoull(buffer_text(&text), NULL, 16) : 0;
    buffer_free(&text);
    return r == 0 || r == -ENOENT ? 0 : error_system(err, r, "reading %s/" ROOT_FILE, root->path);
}

int root_remove_id(struct store *root, struct error *err) {
    int r = remove_file(root, ROOT_FILE, NULL, err);
    if (r == 0 && (r = root->ops->sync(root, 0)) < 0)
        return error_system(err, r, "syncing %s", root->path);
    return r;
}

/* An id that a crash has cut short is as good as a new one, and an empty file counts as having no
 * id. */
int root_create_id(struct store *root, uint64_t *id, struct error *err) {
    uint64_t fresh = random_u64() | 1;
    char text[ID_SIZE + 1];
    snprintf(text, sizeof text, "%016" PRIx64 "\n", fresh);
    int r = root->ops->put_if_absent(root, ROOT_FILE, span_of(text));
    if (r == -EEXIST && (r = store_remove(root, ROOT_FILE, NULL)) == 0)
        r = root->ops->put_if_absent(root, ROOT_FILE, span_of(text));
    if (r < 0)
        return error_system(err, r, "writing %s/" ROOT_FILE, root->path);
    *id = fresh;
    return 0;
}

static int set_aside(struct store *root, int64_t step, struct error *err) {
    struct step_name from = step_name(step);
    char to[96];
    int r = -EEXIST;
    for (unsigned number = 1; r == -EEXIST; number++) {
        snprintf(to, sizeof to, "%s.set-aside-%u", from.text, number);
        r = root->ops->rename_folder(root, from.text, to);
    }
    return r < 0 ? error_system(err, r, "renaming %s/%s to %s", root->path, from.text, to) : 0;
}

int root_set_aside(struct store *root, int64_t step, struct error *err) {
    vec_steps steps = {0};
    int r = root_scan(root, &steps, err);
    for (size_t i = 0; r == 0 && i < steps.count; i++)
        if (steps.at[i].step > step && steps.at[i].kind != STEP_ABSENT)
            r = set_aside(root, steps.at[i].step, err);
    vec_free(&steps);
    if (r == 0 && (r = root->ops->sync(root, 0)) < 0)
        r = error_system(err, r, "syncing %s", root->path);
    return r;
}
