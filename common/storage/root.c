#include "common/storage/root.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/format/manifest.h"
#include "common/source/native.h"
#include "common/source/stock.h"
#include "common/storage/folder.h"

enum {
    ID_SIZE = 17, /* in hexadecimal, with a line end */
    /* One change may be a holder's last before it stopped. */
    BEATS_OF_LIFE = 3,
};

int root_open_step(const struct folder *root, int64_t step, unsigned flags, mode_t file_mode,
                   struct folder *out, struct error *err) {
    struct step_name name = step_name(step);
    int r = root->storage->open_folder(root->descriptor, name.text, flags,
                                       file_mode | (file_mode & 0444) >> 2 | 0700);
    if (r < 0)
        return error_system(err, r, "opening %s/%s", root->path, name.text);
    struct buffer path = {0};
    buffer_print(&path, "%s/%s", root->path, name.text);
    *out = (struct folder){root->storage, r, (char *)path.at, NULL};
    if (!path.failed)
        return 0;
    folder_free(out);
    return error_memory(err);
}

struct stored_step root_look(const struct folder *root, int64_t step) {
    struct stored_step found = {.step = step, .kind = STEP_NATIVE};
    struct folder folder = {0};
    struct checkpoint_stamp stamp = {0};
    struct error ignored;
    int r = root_open_step(root, step, 0, 0, &folder, &ignored);
    if (r == 0 && (r = native_stamp(&folder, &stamp, &ignored)) == -ENOENT) {
        /* Its contents would make a better id, but may be large, and there may be many. */
        struct buffer nothing = {0};
        struct file_status status = {0};
        r = folder_read(&folder, STOCK_METADATA, 0, &nothing, &status);
        stamp.id = (struct checkpoint_id){status.size, status.modified_ns};
        found.kind = STEP_STOCK;
        buffer_free(&nothing);
    }
    folder_free(&folder);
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

int root_scan(const struct folder *root, vec_steps *steps, struct error *err) {
    struct blobs names = {0};
    int r = root->storage->list(root->descriptor, &names);
    for (size_t i = 0; r == 0 && i < blobs_count(&names); i++) {
        int64_t step = step_of_name((const char *)blobs_get(&names, i).data);
        if (step >= 0 && !vec_push(steps, root_look(root, step)))
            r = -ENOMEM;
    }
    blobs_free(&names);
    if (steps->count)
        qsort(steps->at, steps->count, sizeof *steps->at, compare_steps);
    return r < 0 ? error_system(err, r, "listing %s", root->path) : 0;
}

struct stored_step steps_newest(const vec_steps *steps, int64_t step) {
    for (size_t i = steps->count; i--;)
        if (steps->at[i].step <= step && steps->at[i].kind != STEP_ABSENT)
            return steps->at[i];
    return (struct stored_step){.step = -1};
}

/* Opens the file anew, which makes a network file system ask its server. */
static uint64_t last_beat(const struct folder *root) {
    struct buffer nothing = {0};
    struct file_status status = {0};
    folder_read(root, ROOT_FILE, 0, &nothing, &status);
    buffer_free(&nothing);
    return status.modified_ns;
}

/* A lock alone is no sign of life: that of a node which has lost power lasts until its lease ends.
 */
int root_lock(const struct folder *root, mode_t file_mode, uint64_t wait_ms,
              const atomic_bool *cancelled, int *lock, struct error *err) {
    uint64_t start = now_ms(), beat = 0;
    int r, changes = -1;
    while ((r = root->storage->lock_file(root->descriptor, ROOT_FILE, LOCK_ALONE | LOCK_CREATE,
                                         file_mode | 0600)) == -EAGAIN) {
        uint64_t latest = last_beat(root), waited_ms = now_ms() - start;
        changes += latest != beat;
        beat = latest;
        if (changes >= BEATS_OF_LIFE)
            return error_set(err, -EBUSY,
                             "another job is running on %s; stop it, or give this one another root",
                             root->path);
        if (*cancelled || waited_ms >= wait_ms)
            return error_set(err, -ETIMEDOUT,
                             "an earlier job has kept %s/" ROOT_FILE " locked for %s; see to its "
                             "dcpd, or raise DCPD_TIMEOUT",
                             root->path, show_duration(waited_ms).text);
        usleep(1000 * (useconds_t)MIN(5 + waited_ms / 20, 200));
    }
    *lock = MAX(r, -1);
    return r >= 0 || r == -EROFS || r == -EACCES
               ? 0
               : error_system(err, r, "locking %s/" ROOT_FILE, root->path);
}

int root_read_id(const struct folder *root, uint64_t *id, struct error *err) {
    struct buffer text = {0};
    int r = folder_read(root, ROOT_FILE, ID_SIZE, &text, NULL);
    *id = r == 0 ? strtoull(buffer_text(&text), NULL, 16) : 0;
    buffer_free(&text);
    return r == 0 || r == -ENOENT ? 0 : error_system(err, r, "reading %s/" ROOT_FILE, root->path);
}

/* In place, since the lock goes with the file. A torn id is as good as a new one. */
int root_renew_id(const struct folder *root, int lock, uint64_t *id, struct error *err) {
    uint64_t fresh = random_u64() | 1;
    char text[ID_SIZE + 1];
    snprintf(text, sizeof text, "%016" PRIx64 "\n", fresh);
    int r = lock < 0 ? -EACCES : storage_write(root->storage, lock, span_of(text), 0);
    if (r == 0)
        r = root->storage->sync(lock);
    if (r < 0)
        return error_system(err, r, "writing %s/" ROOT_FILE, root->path);
    *id = fresh;
    return 0;
}

static int set_aside(const struct folder *root, int64_t step, struct error *err) {
    struct step_name from = step_name(step);
    char to[96];
    int r = -EEXIST;
    for (unsigned number = 1; r == -EEXIST || r == -ENOTEMPTY || r == -EISDIR; number++) {
        snprintf(to, sizeof to, "%s.set-aside-%u", from.text, number);
        r = root->storage->rename(root->descriptor, from.text, to);
    }
    return r < 0 ? error_system(err, r, "renaming %s/%s to %s", root->path, from.text, to) : 0;
}

int root_set_aside(const struct folder *root, int64_t step, struct error *err) {
    vec_steps steps = {0};
    int r = root_scan(root, &steps, err);
    for (size_t i = 0; r == 0 && i < steps.count; i++)
        if (steps.at[i].step > step && steps.at[i].kind != STEP_ABSENT)
            r = set_aside(root, steps.at[i].step, err);
    vec_free(&steps);
    if (r == 0 && (r = root->storage->sync_folder(root->descriptor, 0)) < 0)
        r = error_system(err, r, "syncing %s", root->path);
    return r;
}
