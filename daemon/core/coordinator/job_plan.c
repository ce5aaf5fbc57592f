#include "daemon/core/coordinator/job_plan.h"

#include "common/plan/save_plan.h"
#include "common/tensor/piece.h"
#include "daemon/core/coordinator/differing.h"

struct job_plan *job_plan_new(size_t member_count, uint32_t world_size) {
    struct job_plan *plan = calloc(1, sizeof *plan + member_count * sizeof *plan->members);
    if (plan) {
        plan->references = 1;
        pthread_mutex_init(&plan->mutex, NULL);
        plan->world_size = world_size;
        plan->member_count = member_count;
    }
    return plan;
}

struct job_plan *job_plan_ref(struct job_plan *plan) {
    plan->references++;
    return plan;
}

void job_plan_unref(struct job_plan *plan) {
    if (!plan || --plan->references)
        return;
    for (size_t i = 0; i < plan->member_count; i++) {
        shared_layout_unref(plan->members[i].layout);
        vec_free(&plan->members[i].job_leaves);
        vec_free(&plan->members[i].renamed);
        blobs_free(&plan->members[i].names);
    }
    vec_free(&plan->differing);
    buffer_free(&plan->differing_names);
    save_plan_free(&plan->plan);
    plan_sections_free(&plan->sections);
    pthread_mutex_destroy(&plan->mutex);
    free(plan);
}

static bool extract_member_plan(const struct save_plan *plan, const struct layout *all,
                                struct plan_member *member) {
    for (uint32_t i = 0; i < member->layout->layout.shards.count; i++) {
        uint32_t slot = plan->slots[member->first_shard + i];
        member->value_count += slot == SLOT_MANIFEST;
        if (slot >= SLOT_MANIFEST || !blobs_count(&plan->names))
            continue;
        uint32_t name = plan->renamed[all->shards.at[member->first_shard + i].leaf];
        if (name != NO_INDEX && (!vec_push(&member->renamed, i) ||
                                 !blobs_add(&member->names, blobs_get(&plan->names, name))))
            return false;
    }
    return true;
}

static int merge(const struct job_plan *plan, struct layout *all, struct error *err) {
    size_t shards = 0, numbers = 0;
    for (size_t i = 0; i < plan->member_count; i++) {
        shards += plan->members[i].layout->layout.shards.count;
        numbers += plan->members[i].layout->layout.boxes.count;
    }
    int r = vec_reserve(&all->shards, shards) && vec_reserve(&all->boxes, numbers)
                ? 0
                : error_memory(err);
    for (size_t i = 0; r == 0 && i < plan->member_count; i++)
        r = layout_merge(all, &plan->members[i].layout->layout, NO_INDEX, err);
    return r;
}

static bool find_differing(const struct job_plan *plan, Pb__Report *const *joined,
                           vec_u32 *differing) {
    struct digest_comparison comparison;
    if (!digests_begin(&comparison, plan->leaf_count))
        return false;
    for (size_t i = 0; i < plan->member_count; i++)
        digests_compare(&comparison, joined[i]->joined, &plan->members[i].job_leaves);
    return digests_end(&comparison, differing);
}

bool job_plan_fits(const struct job_plan *plan, Pb__Report *const *joined) {
    vec_u32 now = {0};
    bool same = find_differing(plan, joined, &now) && now.count == plan->differing.count &&
                (!now.count || !memcmp(now.at, plan->differing.at, now.count * sizeof *now.at));
    vec_free(&now);
    return same;
}

/* `all` has the members' shards in their order. A leaf without shards has no digest. */
static bool number_leaves(struct job_plan *plan, const struct layout *all) {
    plan->leaf_count = all->leaves.count;
    for (size_t i = 0, shard = 0; i < plan->member_count; i++) {
        const struct layout *own = &plan->members[i].layout->layout;
        uint32_t *numbers = new_array(own->leaves.count, sizeof *numbers);
        if (!numbers)
            return false;
        for (size_t n = 0; n < own->shards.count; n++)
            numbers[own->shards.at[n].leaf] = all->shards.at[shard++].leaf;
        plan->members[i].job_leaves = (vec_u32){numbers, own->leaves.count, own->leaves.count};
    }
    return true;
}

static int separate_differing(struct job_plan *plan, Pb__Report *const *joined, struct layout *all,
                              struct error *err) {
    if (!number_leaves(plan, all) || !find_differing(plan, joined, &plan->differing))
        return error_memory(err);
    for (size_t i = 0; i < plan->differing.count; i++)
        path_list(layout_path(all, plan->differing.at[i]), &plan->differing_names);
    return plan->differing_names.failed ? error_memory(err)
                                        : differing_separate(all, &plan->differing, err);
}

int job_plan_build(struct job_plan *plan, Pb__Report *const *joined, struct error *err) {
    struct layout all = {0};
    int r = merge(plan, &all, err);
    if (r == 0)
        r = separate_differing(plan, joined, &all, err);
    if (r == 0)
        r = save_plan_build(&plan->plan, &all, plan->world_size, err);
    for (size_t i = 0, first = 0; r == 0 && i < plan->member_count; i++) {
        plan->members[i].first_shard = first;
        first += plan->members[i].layout->layout.shards.count;
        if (!extract_member_plan(&plan->plan, &all, &plan->members[i]))
            r = error_memory(err);
    }
    layout_free(&all);
    return r;
}

int job_plan_pack(struct job_plan *plan, struct error *err) {
    struct layout all = {0};
    pthread_mutex_lock(&plan->mutex);
    int r = plan->packed ? 0 : merge(plan, &all, err);
    if (r == 0 && !plan->packed)
        r = differing_separate(&all, &plan->differing, err);
    if (r == 0 && !plan->packed &&
        !(plan->packed = plan_sections_pack(&plan->sections, &plan->plan, &all))) {
        plan_sections_free(&plan->sections);
        r = error_memory(err);
    }
    pthread_mutex_unlock(&plan->mutex);
    layout_free(&all);
    return r;
}

void job_plan_for_member(const struct job_plan *plan, size_t member, struct plan_message *message) {
    const struct plan_member *own = &plan->members[member];
    *message = (struct plan_message){PB__MEMBER_PLAN__INIT, PB__PLACES__INIT,
                                     blobs_to_message(&own->names)};
    message->places.n_files = message->places.n_offsets = own->layout->layout.shards.count;
    message->places.files = plan->plan.slots + own->first_shard;
    message->places.offsets = plan->plan.offsets + own->first_shard;
    message->plan.places = &message->places;
    message->plan.renamed = own->renamed.at;
    message->plan.n_renamed = own->renamed.count;
    message->plan.names = &message->names;
}

/* Notes each file's size and where its checksums are. */
static bool take_report(const struct save_plan *plan, const Pb__WrittenFiles *report,
                        struct file_list *list, const uint32_t **checksums, size_t *found) {
    size_t count = report->n_ranks, used = 0;
    if (report->n_slots != count || report->n_sizes != count || report->n_data_offsets != count ||
        count > plan->files.count)
        return false;
    for (size_t i = 0; i < count; i++) {
        uint32_t index = save_plan_file(plan, report->ranks[i], report->slots[i]);
        uint64_t blocks = divide_up(report->sizes[i], BLOCK_SIZE_DEFAULT);
        if (index == NO_INDEX || report->data_offsets[i] > report->sizes[i] ||
            report->sizes[i] - report->data_offsets[i] != plan->files.at[index].data_size ||
            blocks > report->n_checksums - used)
            return false;

        static const uint32_t none[1];
        *found += !checksums[index];
        checksums[index] = blocks ? report->checksums + used : none;
        list->sizes.at[index] = report->sizes[i];
        list->data_offsets.at[index] = report->data_offsets[i];
        used += blocks;
    }
    return true;
}

int job_plan_collect_files(const struct job_plan *plan, const Pb__WrittenFiles *const *reports,
                           struct file_list *list, struct error *err) {
    size_t count = plan->plan.files.count, found = 0;
    const uint32_t **checksums = new_array(count, sizeof *checksums);
    if (!checksums || !vec_reserve(&list->sizes, count) ||
        !vec_reserve(&list->data_offsets, count)) {
        free(checksums);
        return error_memory(err);
    }
    list->sizes.count = list->data_offsets.count = count;
    bool valid = true;
    for (size_t i = 0; valid && i < plan->member_count; i++)
        valid = reports[i] && take_report(&plan->plan, reports[i], list, checksums, &found);
    int r = valid && found == count
                ? 0
                : error_set(err, -EBADMSG, "the members' files differ from the plan");
    for (size_t i = 0; r == 0 && i < count; i++) {
        size_t blocks = divide_up(list->sizes.at[i], BLOCK_SIZE_DEFAULT);
        if (!vec_append(&list->checksums, checksums[i], blocks))
            r = error_memory(err);
    }
    free(checksums);
    return r;
}

void file_list_free(struct file_list *list) {
    vec_free(&list->sizes);
    vec_free(&list->data_offsets);
    vec_free(&list->checksums);
}
