#include "common/plan/save_plan.h"

#include "common/tensor/tiling.h"
#include "common/tensor/tree_check.h"

enum {
    SIZE_CLASSES = 5
}; /* element sizes 16, 8, 4, 2 and 1 */

/* A group of equal boxes, of which one is to be written. */
struct replicas {
    uint64_t bytes;
    size_t first, count; /* a range of planner.holders */
};

struct rank_totals {
    /* Frozen shards are balanced separately, so that they stay with their writers whatever else
     * changes. */
    uint64_t bytes, frozen_bytes;
    uint32_t leaf, shards_of_leaf; /* `leaf` is the latest leaf seen, plus one */
    uint32_t slot_count;
    size_t first_slot;
};

struct planner {
    struct save_plan *plan;
    const struct layout *layout;
    uint32_t world_size;
    struct leaf_index index;

    struct rank_totals *ranks;
    VEC(struct replicas) replicas;
    vec_u32 holders;
    vec_u32 shared_leaves; /* the leaves that have groups in `replicas` */
};

/* Returns the counter of the bytes, frozen or not like this shard, that its rank has to write so
 * far. */
static uint64_t *load_of(const struct planner *planner, uint32_t shard) {
    const struct shard *at = &planner->layout->shards.at[shard];
    struct rank_totals *rank = &planner->ranks[at->rank];
    return planner->layout->leaves.at[at->leaf].frozen ? &rank->frozen_bytes : &rank->bytes;
}

static void choose(struct planner *planner, uint32_t shard, uint64_t bytes) {
    planner->plan->slots[shard] = 0;
    *load_of(planner, shard) += bytes;
}

/* Chooses the writers of the tiles that leave no choice, and records the others for balance(). */
static bool choose_tiles(struct planner *planner, const vec_tiles *tiles, uint32_t leaf) {
    bool small = layout_leaf_bytes(planner->layout, leaf) <= SMALL_TENSOR;
    unsigned element_size = layout_element_size(planner->layout, leaf);
    for (size_t first = 0, end; first < tiles->count; first = end) {
        const struct tile *tile = &tiles->at[first];
        for (end = first + 1; end < tiles->count && !box_compare(tile->box, tiles->at[end].box);)
            end++;
        uint64_t bytes = box_volume(tile->box) * element_size;
        if (small || end - first == 1) {
            choose(planner, tile->shard, bytes);
            continue;
        }
        if (!vec_push(&planner->replicas,
                      (struct replicas){bytes, planner->holders.count, end - first}))
            return false;
        for (size_t i = first; i < end; i++)
            if (!vec_push(&planner->holders, tiles->at[i].shard))
                return false;
    }
    return true;
}

/* Call this once all of the leaf's writers have been chosen. */
static void assign_slots(struct planner *planner, uint32_t leaf) {
    const struct layout *layout = planner->layout;
    bool value = layout_is_value(layout, leaf);
    bool public = !value && dtype_is_portable(layout->leaves.at[leaf].type) &&
                  !path_is_rank_local(layout_path(layout, leaf));
    for (uint32_t i = planner->index.starts[leaf]; i < planner->index.starts[leaf + 1]; i++) {
        uint32_t shard = planner->index.shards[i], *slot = &planner->plan->slots[shard];
        if (*slot == SLOT_UNWRITTEN)
            continue;
        if (value) {
            *slot = SLOT_MANIFEST;
            continue;
        }
        struct rank_totals *rank = &planner->ranks[layout->shards.at[shard].rank];
        if (rank->leaf != leaf + 1) {
            rank->leaf = leaf + 1;
            rank->shards_of_leaf = 0;
        }
        *slot = SLOT_KINDS * rank->shards_of_leaf++ + (public ? 0 : SLOT_BARE) +
                (layout->leaves.at[leaf].frozen ? SLOT_FROZEN : 0);
        rank->slot_count = MAX(rank->slot_count, *slot + 1);
    }
}

static int choose_writers(struct planner *planner, struct error *err) {
    const struct layout *layout = planner->layout;
    const struct leaf_index *index = &planner->index;
    vec_tiles tiles = {0};
    int r = 0;
    for (uint32_t leaf = 0; r == 0 && leaf < layout->leaves.count; leaf++) {
        if (planner->plan->superseded[leaf])
            continue;
        size_t groups = planner->replicas.count;
        r = tiles_collect(&tiles, layout, index, leaf) ? tiles_check(&tiles, layout, leaf, err)
                                                       : error_memory(err);
        if (r == 0 && !choose_tiles(planner, &tiles, leaf))
            r = error_memory(err);
        /* A tensor without elements still needs an entry for PyTorch's readers to find. */
        if (!tiles.count && index->starts[leaf] < index->starts[leaf + 1])
            choose(planner, index->shards[index->starts[leaf]], 0);
        /* Assign the slots now if possible, while the leaf's shards are in the cache. */
        if (planner->replicas.count == groups)
            assign_slots(planner, leaf);
        else if (!vec_push(&planner->shared_leaves, leaf))
            r = error_memory(err);
    }
    vec_free(&tiles);
    return r;
}

static int compare_replicas(const void *left, const void *right) {
    const struct replicas *a = left, *b = right;
    return a->bytes != b->bytes ? COMPARE(b->bytes, a->bytes) : COMPARE(a->first, b->first);
}

/* Gives each group of replicas, largest first, to the holder that has the least to write so far. */
static void balance(struct planner *planner) {
    if (planner->replicas.count)
        qsort(planner->replicas.at, planner->replicas.count, sizeof(struct replicas),
              compare_replicas);
    for (size_t i = 0; i < planner->replicas.count; i++) {
        const struct replicas *group = &planner->replicas.at[i];
        const uint32_t *holders = planner->holders.at + group->first;
        uint32_t best = holders[0];
        for (size_t h = 1; h < group->count; h++)
            if (*load_of(planner, holders[h]) < *load_of(planner, best))
                best = holders[h];
        choose(planner, best, group->bytes);
    }
}

struct slot_totals {
    bool used;
    uint64_t next[SIZE_CLASSES];
};

static struct slot_totals *totals_of(const struct planner *planner, struct slot_totals *all_totals,
                                     size_t shard) {
    uint32_t slot = planner->plan->slots[shard];
    if (slot >= SLOT_MANIFEST)
        return NULL;
    return &all_totals[planner->ranks[planner->layout->shards.at[shard].rank].first_slot + slot];
}

static unsigned size_class(const struct layout *layout, size_t shard) {
    unsigned size = layout_element_size(layout, layout->shards.at[shard].leaf);
    return SIZE_CLASSES - 1 - (unsigned)__builtin_ctz(size);
}

/* safetensors allows no padding, so the widest elements go first to keep all of them aligned.
 * Afterwards each shard's offset counts from the start of its size class, and the slot's totals
 * hold those starts. */
static bool list_files(struct planner *planner, struct slot_totals *all_totals) {
    const struct layout *layout = planner->layout;
    for (size_t shard = 0; shard < layout->shards.count; shard++) {
        struct slot_totals *totals = totals_of(planner, all_totals, shard);
        if (totals) {
            totals->used = true;
            uint64_t *next = &totals->next[size_class(layout, shard)];
            planner->plan->offsets[shard] = *next;
            *next += layout_shard_bytes(layout, shard);
        }
    }
    for (uint32_t rank = 0; rank < planner->world_size; rank++) {
        for (uint32_t slot = 0; slot < planner->ranks[rank].slot_count; slot++) {
            struct slot_totals *totals = &all_totals[planner->ranks[rank].first_slot + slot];
            uint64_t size = 0;
            for (unsigned i = 0; i < SIZE_CLASSES; i++) {
                uint64_t bytes = totals->next[i];
                totals->next[i] = size;
                size += bytes;
            }

            if (totals->used &&
                !vec_push(&planner->plan->files, (struct planned_file){rank, slot, size}))
                return false;
        }
    }
    return true;
}

static int place_shards(struct planner *planner, struct error *err) {
    const struct layout *layout = planner->layout;
    struct save_plan *plan = planner->plan;
    size_t slot_count = 0;
    for (uint32_t rank = 0; rank < planner->world_size; rank++) {
        planner->ranks[rank].first_slot = slot_count;
        slot_count += planner->ranks[rank].slot_count;
    }
    struct slot_totals *all_totals = new_array(slot_count, sizeof *all_totals);
    int r = all_totals && list_files(planner, all_totals) ? 0 : error_memory(err);
    for (size_t shard = 0; r == 0 && shard < layout->shards.count; shard++) {
        struct slot_totals *totals = totals_of(planner, all_totals, shard);
        if (totals)
            plan->offsets[shard] += totals->next[size_class(layout, shard)];
    }
    free(all_totals);
    return r;
}

/* The first tensor with a dotted name keeps it; later ones get "#2", "#3" and so on. */
static bool rename_collisions(struct save_plan *plan, const struct layout *layout) {
    struct intern taken = {0};
    struct buffer name = {0};
    bool ok = intern_add(&taken, span_of("__metadata__"), NULL) >= 0;
    for (uint32_t leaf = 0; ok && leaf < layout->leaves.count; leaf++) {
        buffer_truncate(&name, 0);
        path_dotted(layout_path(layout, leaf), &name);
        int added =
            layout_is_value(layout, leaf) ? 1 : intern_add(&taken, buffer_span(&name), NULL);
        plan->renamed[leaf] = added ? NO_INDEX : 0;
        ok = added >= 0;
    }
    for (uint32_t leaf = 0; ok && leaf < layout->leaves.count; leaf++) {
        if (plan->renamed[leaf] == NO_INDEX)
            continue;
        int added = 0;
        for (unsigned n = 2; !added && !name.failed; n++) {
            buffer_truncate(&name, 0);
            path_dotted(layout_path(layout, leaf), &name);
            buffer_print(&name, "#%u", n);
            added = intern_add(&taken, buffer_span(&name), NULL);
        }
        plan->renamed[leaf] = (uint32_t)blobs_count(&plan->names);
        ok = added > 0 && blobs_add(&plan->names, buffer_span(&name));
    }
    ok = ok && !name.failed;
    intern_free(&taken);
    buffer_free(&name);
    return ok;
}

static int run(struct planner *planner, struct error *err) {
    const struct layout *layout = planner->layout;
    for (size_t shard = 0; shard < layout->shards.count; shard++) {
        if (layout->shards.at[shard].rank >= planner->world_size)
            return error_set(err, -EBADMSG, "a shard belongs to a rank outside the job");
        planner->plan->slots[shard] = SLOT_UNWRITTEN;
    }
    int r = tree_check(layout, planner->plan->superseded, err);
    if (r == 0)
        r = choose_writers(planner, err);
    if (r < 0)
        return r;
    balance(planner);
    for (size_t i = 0; i < planner->shared_leaves.count; i++)
        assign_slots(planner, planner->shared_leaves.at[i]);
    return rename_collisions(planner->plan, layout) ? place_shards(planner, err)
                                                    : error_memory(err);
}

int save_plan_build(struct save_plan *plan, const struct layout *layout, uint32_t world_size,
                    struct error *err) {
    struct planner planner = {
        .plan = plan,
        .layout = layout,
        .world_size = world_size,

        .ranks = new_array(world_size, sizeof *planner.ranks),
    };
    plan->slots = new_array(layout->shards.count, sizeof *plan->slots);
    plan->offsets = new_array(layout->shards.count, sizeof *plan->offsets);
    plan->renamed = new_array(layout->leaves.count, sizeof *plan->renamed);
    plan->superseded = new_array(layout->leaves.count, sizeof *plan->superseded);
    bool allocated = plan->superseded && planner.ranks && plan->slots && plan->offsets &&
                     plan->renamed && leaf_index_build(&planner.index, layout);
    int r = allocated ? run(&planner, err) : error_memory(err);
    leaf_index_free(&planner.index);

    free(planner.ranks);
    vec_free(&planner.replicas);
    vec_free(&planner.holders);
    vec_free(&planner.shared_leaves);
    return r;
}

void save_plan_free(struct save_plan *plan) {
    free(plan->slots);
    free(plan->offsets);
    free(plan->renamed);
    blobs_free(&plan->names);
    vec_free(&plan->files);
    free(plan->superseded);
    *plan = (struct save_plan){0};
}
