#include "common/tensor/tree_check.h"

struct containers {
    struct intern paths;
    struct buffer kinds; /* the kind of each container's keys */
};

static int visit(struct containers *containers, const struct layout *layout, uint32_t leaf,
                 bool *superseded, struct error *err) {
    struct span path = layout_path(layout, leaf), rest = path;
    struct key key;
    for (struct span above = {path.data, 0}; path_next(&rest, &key);
         above.size = path.size - rest.size) {
        uint8_t kind = key.kind == KEY_NUMBER ? KEY_NAME : (uint8_t)key.kind;
        uint32_t index;
        int added = intern_add(&containers->paths, above, &index);
        if (added > 0)
            buffer_add(&containers->kinds, &kind, 1);
        if (added < 0 || containers->kinds.failed)
            return error_memory(err);
        uint32_t other = added ? intern_find(&layout->paths, above) : NO_INDEX;
        if (other != NO_INDEX) {
            if (layout->leaves.at[other].type != LEAF_EMPTY_MAPPING || kind != KEY_NAME)
                return error_set(err, -EINVAL,
                                 "'%s' is %s, and also a container that holds '%s'; ranks must "
                                 "agree on it, or give it a key of their own",
                                 show_path(above).text, show_leaf(layout, other).text,
                                 show_path(path).text);
            superseded[other] = true;
        }
        if (containers->kinds.at[index] != kind)
            return error_set(err, -EINVAL,
                             "'%s' is used as more than one of mapping, list, tuple and RankLocal; "
                             "ranks must agree on it",
                             show_path(above).text);
    }
    return 0;
}

int tree_check(const struct layout *layout, bool *superseded, struct error *err) {
    struct containers containers = {0};
    int r = 0;
    for (uint32_t leaf = 0; r == 0 && leaf < layout->leaves.count; leaf++)
        r = visit(&containers, layout, leaf, superseded, err);
    intern_free(&containers.paths);
    buffer_free(&containers.kinds);
    return r;
}
