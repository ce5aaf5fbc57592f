#include "daemon/core/member/node_plan.h"

#include "common/tensor/layout_wire.h"

static int node_layout_build(const struct rank_layout *ranks, size_t count,
                             struct node_layout **out, struct error *err) {
    struct node_layout *layout = calloc(1, sizeof *layout + count * sizeof *layout->ranks);
    if (!layout)
        return error_memory(err);
    int r = 0;
    for (size_t i = 0; r == 0 && i < count; i++) {
        layout->ranks[layout->rank_count++] = shared_layout_ref(ranks[i].layout);
        r = layout_merge(&layout->merged, &ranks[i].layout->layout, ranks[i].rank, err);
    }
    if (r < 0)
        node_layout_free(layout);
    else
        *out = layout;
    return r;
}

static bool node_layout_matches(const struct node_layout *layout, const struct rank_layout *ranks,
                                size_t count) {
    if (!layout || layout->rank_count != count)
        return false;
    for (size_t i = 0; i < count; i++)
        if (layout->ranks[i] != ranks[i].layout)
            return false;
    return true;
}

int node_layout_update(struct node_layout **layout, const struct rank_layout *ranks, size_t count,
                       struct buffer *packed, struct error *err) {
    struct node_layout *fresh = NULL;
    int r = node_layout_matches(*layout, ranks, count)
                ? 0
                : node_layout_build(ranks, count, &fresh, err);
    if (!fresh)
        return r;
    layout_pack(&fresh->merged, packed);
    if (packed->failed) {
        node_layout_free(fresh);
        return error_memory(err);
    }
    node_layout_free(*layout);
    *layout = fresh;
    return 0;
}

bool node_layout_merge_digests(const struct node_layout *layout, const struct rank_layout *ranks,
                               vec_u64 *merged) {
    struct seen {
        uint32_t digest, count;
    } *seen = new_array(layout->merged.leaves.count, sizeof *seen);
    bool ok = seen;
    for (size_t i = 0, begin = 0; ok && i < layout->rank_count; i++) {
        const uint64_t *digests = ranks[i].digests;
        size_t shards = layout->ranks[i]->layout.shards.count;
        for (size_t d = 0; ok && d < ranks[i].digest_count && digests[d] >> 32 < shards; d++) {
            uint32_t leaf = layout->merged.shards.at[begin + (digests[d] >> 32)].leaf;
            uint32_t digest = (uint32_t)digests[d];
            if (seen[leaf].count == 0 || (seen[leaf].count == 1 && seen[leaf].digest != digest)) {
                seen[leaf] = (struct seen){digest, seen[leaf].count + 1};
                ok = vec_push(merged, (uint64_t)leaf << 32 | digest);
            }
        }
        begin += shards;
    }
    free(seen);
    return ok;
}

void node_layout_free(struct node_layout *layout) {
    if (!layout)
        return;
    for (size_t i = 0; i < layout->rank_count; i++)
        shared_layout_unref(layout->ranks[i]);
    layout_free(&layout->merged);
    free(layout);
}

static bool read_names(const Pb__MemberPlan *message, const struct layout *layout,
                       struct span *names) {
    struct blobs renames;
    size_t count = layout->shards.count;
    if (!message->places || message->places->n_files != count ||
        message->places->n_offsets != count || !blobs_view(message->names, &renames) ||
        blobs_count(&renames) != message->n_renamed)
        return false;
    for (size_t i = 0; i < message->n_renamed; i++) {
        if (message->renamed[i] >= count)
            return false;
        names[layout->shards.at[message->renamed[i]].leaf] = blobs_get(&renames, i);
    }
    return true;
}

static int plan_rank(struct rank_plan *rank, const struct planned_shards *shards, size_t begin,
                     size_t end, struct error *err) {
    uint32_t value = 0;
    for (size_t shard = begin; shard < end; shard++) {
        if (!layout_is_value(shards->layout, shards->layout->shards.at[shard].leaf))
            continue;
        if (shards->slots[shard] == SLOT_MANIFEST && !vec_push(&rank->values, value))
            return error_memory(err);
        value++;
    }
    return rank_files_build(&rank->files, shards, begin, end, err);
}

int node_plan_build(const struct node_layout *layout, const Pb__MemberPlan *message,
                    struct node_plan **out, struct error *err) {
    struct node_plan *plan = calloc(1, sizeof *plan + layout->rank_count * sizeof *plan->ranks);
    if (!plan)
        return error_memory(err);
    plan->references = 1;
    plan->rank_count = layout->rank_count;
    struct span *names = new_array(layout->merged.leaves.count, sizeof *names);
    int r = names ? 0 : error_memory(err);
    if (r == 0 && !read_names(message, &layout->merged, names))
        r = error_set(err, -EBADMSG, "the coordinator's plan does not fit this node's layout");
    for (size_t i = 0, begin = 0; r == 0 && i < layout->rank_count; i++) {
        struct planned_shards shards = {&layout->merged, message->places->files,
                                        message->places->offsets, names};
        size_t end = begin + layout->ranks[i]->layout.shards.count;
        r = plan_rank(&plan->ranks[i], &shards, begin, end, err);
        begin = end;
    }
    free(names);
    if (r < 0)
        node_plan_unref(plan);
    else
        *out = plan;
    return r;
}

struct node_plan *node_plan_ref(struct node_plan *plan) {
    plan->references++;
    return plan;
}

void node_plan_unref(struct node_plan *plan) {
    if (!plan || --plan->references)
        return;
    for (size_t i = 0; i < plan->rank_count; i++) {
        rank_files_free(&plan->ranks[i].files);
        vec_free(&plan->ranks[i].values);
    }
    free(plan);
}
