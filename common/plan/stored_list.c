#include "common/base/message.h"
#include "common/plan/save_plan.h"
#include "common/tensor/layout_wire.h"

static int compare_files(const void *left, const void *right) {
    const struct planned_file *a = left, *b = right;
    return a->rank != b->rank ? COMPARE(a->rank, b->rank) : COMPARE(a->slot, b->slot);
}

uint32_t save_plan_file(const struct save_plan *plan, uint32_t rank, uint32_t slot) {
    struct planned_file key = {rank, slot, 0};
    const struct planned_file *file =
        plan->files.count
            ? bsearch(&key, plan->files.at, plan->files.count, sizeof key, compare_files)
            : NULL;
    return file ? (uint32_t)(file - plan->files.at) : NO_INDEX;
}

int stored_list_build(struct stored_list *list, const struct save_plan *plan,
                      const struct layout *layout, struct error *err) {
    size_t count = layout->shards.count;
    uint32_t *leaves = new_array(layout->leaves.count, sizeof *leaves);
    int r = leaves && vec_reserve(&list->files, count) && vec_reserve(&list->offsets, count) &&
                    vec_reserve(&list->layout.shards, count)
                ? 0
                : error_memory(err);
    for (uint32_t leaf = 0; r >= 0 && leaf < layout->leaves.count; leaf++)
        if (!plan->superseded[leaf])
            r = layout_copy_leaf(&list->layout, layout, leaf, &leaves[leaf], err);

    uint32_t file = 0;
    for (size_t shard = 0; r >= 0 && shard < count; shard++) {
        const struct shard *at = &layout->shards.at[shard];
        uint32_t slot = plan->slots[shard];
        if (slot == SLOT_UNWRITTEN)
            continue;
        if (slot != SLOT_MANIFEST &&
            (plan->files.at[file].rank != at->rank || plan->files.at[file].slot != slot))
            file = save_plan_file(plan, at->rank, slot);
        struct box box = layout_box(layout, shard);
        r = layout_add_shard(&list->layout, leaves[at->leaf], at->rank, box.offset, box.extent,
                             err);
        list->files.at[list->files.count++] = slot == SLOT_MANIFEST ? 0 : file;
        list->offsets.at[list->offsets.count++] = plan->offsets[shard];
    }
    free(leaves);
    return MIN(r, 0);
}

void stored_list_free(struct stored_list *list) {
    layout_free(&list->layout);
    vec_free(&list->files);
    vec_free(&list->offsets);
}

bool plan_sections_pack(struct plan_sections *sections, const struct save_plan *plan,
                        const struct layout *layout) {
    struct stored_list list = {0};
    struct layout_message message = {0};
    struct error err;
    bool ok = stored_list_build(&list, plan, layout, &err) == 0 &&
              layout_to_message(&list.layout, &message);
    if (ok) {
        Pb__Places places = PB__PLACES__INIT;
        places.n_files = places.n_offsets = list.files.count;
        places.files = list.files.at;
        places.offsets = list.offsets.at;
        message_pack(&message.tree, &sections->tree);
        message_pack(&message.shards, &sections->shards);
        message_pack(&places, &sections->places);
    }
    layout_message_free(&message);
    stored_list_free(&list);
    return ok && !sections->tree.failed && !sections->shards.failed && !sections->places.failed;
}
