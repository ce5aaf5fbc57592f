#include "common/repo/open.h"

#include <inttypes.h>

#include "common/format/manifest.h"
#include "common/repo/root.h"

enum {
    STEPS_SHOWN = 8
};

static int explain_if_root(struct store *store, struct error *err) {
    vec_steps stored = {0};
    struct error ignored;
    size_t count = 0;
    if (root_scan(store, &stored, &ignored) == 0)
        for (size_t i = 0; i < stored.count; i++)
            if (stored.at[i].kind != STEP_ABSENT)
                stored.at[count++] = stored.at[i];
    struct buffer shown = {0};
    size_t first = count - MIN(count, STEPS_SHOWN);
    for (size_t i = first; i < count; i++)
        buffer_print(&shown, "%s%" PRId64, i > first ? ", " : "", stored.at[i].step);
    if (first)
        buffer_print(&shown, " and %zu earlier ones", first);
    if (count)
        error_format(err, -ENOENT, 0,
                     "%s is a root and not one checkpoint; it has the step%s %s. Give a step's "
                     "folder, such as %s/%s: dcpd.latest() finds the newest",
                     store->path, count > 1 ? "s" : "", buffer_text(&shown), store->path,
                     step_name(stored.at[count - 1].step).text);
    buffer_free(&shown);
    vec_free(&stored);
    return -ENOENT;
}

int checkpoint_stamp(struct store *store, const char *file, struct checkpoint_stamp *stamp,
                     struct error *err) {
    int r = source_stamp(store, file, stamp, err);
    return r == -ENOENT && !file && store->ops->open_folder ? explain_if_root(store, err) : r;
}

int checkpoint_open(struct store *store, const char *file, struct checkpoint_index **out,
                    struct error *err) {
    int r = source_open(store, file, out, err);
    return r == -ENOENT && !file && store->ops->open_folder ? explain_if_root(store, err) : r;
}

struct object *checkpoint_keep(struct store *store) {
    struct object *manifest = NULL;
    /* A process that is removing the checkpoint holds its lock only for a moment. */
    for (int tries = 0; tries < 100; tries++) {
        if (store->ops->open(store, MANIFEST_NAME, READ_CURRENT | READ_TO_KEEP, &manifest) !=
            -EBUSY)
            break;
        store->ops->pause(store, 1);
    }
    return manifest;
}
