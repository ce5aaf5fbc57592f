/* The coordinator's own tasks in a round: planning and committing. */
#include "common/plan/save_plan.h"
#include "common/tensor/piece.h"
#include "daemon/core/coordinator/internal.h"
#include "daemon/core/coordinator/offers.h"

static struct coordinator_round *round_of(struct work *work) {
    return CONTAINER_OF(work, struct coordinator_round, work);
}

static void submit(struct coordinator_round *round, void (*run)(struct work *),
                   void (*done)(struct work *)) {
    round->work = (struct work){.run = run, .done = done};
    round->working = true;
    round->coordinator->host->submit(round->coordinator->context, &round->work);
}

static void end_task(struct coordinator_round *round, enum round_event_kind success,
                     enum round_event_kind failure) {
    round->working = false;
    coordinator_round_step(round, round->work_result < 0 ? failure : success, NO_INDEX,
                           &round->work_error);
}

static bool open_destination(struct coordinator_round *round) {
    const struct coordinator *coordinator = round->coordinator;
    round->work_result = coordinator->host->open_destination(
        coordinator->context, round->sequence, &round->destination, &round->work_error);
    return round->work_result == 0;
}

static void identify(struct work *work) {
    struct coordinator_round *round = round_of(work);
    round->work_result =
        round->coordinator->host->identify(round->destination, &round->id, &round->work_error);
}

static void build(struct work *work) {
    struct coordinator_round *round = round_of(work);
    round->work_result = job_plan_build(round->plan, round->joined, &round->work_error);
}

static void planned(struct work *work) {
    struct coordinator_round *round = round_of(work);
    struct coordinator *coordinator = round->coordinator;
    if (round->work_result == 0 && round->plan && round->plan != coordinator->plan &&
        round->state.phase == ROUND_PLANNING) {
        job_plan_unref(coordinator->plan);
        coordinator->plan = job_plan_ref(round->plan);
        coordinator->plan_serial++;
    }
    end_task(round, EVENT_PLANNED, EVENT_FAILED);
}

static bool has_same_layouts(const struct coordinator *coordinator) {
    for (size_t i = 0; coordinator->plan && i < coordinator->members.count; i++) {
        const struct member_record *member = &coordinator->members.at[i];
        if (coordinator->plan->members[member->position].layout != member->layout)
            return false;
    }
    return coordinator->plan;
}

/* Returns 1 if the plan is yet to be built. */
static int prepare_save(struct coordinator_round *round, struct error *err) {
    struct coordinator *coordinator = round->coordinator;
    size_t count = coordinator->members.count;
    for (size_t i = 0; i < count; i++)
        if (!coordinator->members.at[i].layout)
            return error_set(err, -EBADMSG, "node %s has sent no layout",
                             coordinator->members.at[i].node);
    bool cached = has_same_layouts(coordinator) && job_plan_fits(coordinator->plan, round->joined);
    round->id = coordinator->first_id;
    round->id.save += round->sequence + 1;
    round->plan =
        cached ? job_plan_ref(coordinator->plan) : job_plan_new(count, coordinator->world_size);
    if (!round->plan)
        return error_memory(err);
    for (size_t i = 0; !cached && i < count; i++) {
        const struct member_record *member = &coordinator->members.at[i];
        round->plan->members[member->position].layout = shared_layout_ref(member->layout);
    }
    return !cached;
}

void task_plan(struct coordinator_round *round) {
    round->ready = new_array(round->coordinator->members.count, sizeof *round->ready);
    round->finished = new_array(round->coordinator->members.count, sizeof *round->finished);
    struct error *err = &round->work_error;
    round->work_result = !round->ready || !round->finished ? error_memory(err)
                         : uses_snapshot_policy(round)     ? snapshot_policy_plan(round, err)
                                                           : 0;
    if (round->work_result == 0 && round->call &&
        round->call->action == PB__ROOT_CALL__ACTION__FIND)
        round->work_result = offers_make(round->joined, round->state.member_count,
                                         round->call->step, &round->offers, err);
    if (round->work_result < 0) {
        planned(&round->work);
        return;
    }
    if (round->state.is_load) {
        /* A load from a snapshot has come with its id. */
        if (!round->call && !round->id.daemon && open_destination(round))
            submit(round, identify, planned);
        else
            planned(&round->work);
        return;
    }
    round->work_result = prepare_save(round, &round->work_error);
    if (round->work_result > 0)
        submit(round, build, planned);
    else
        planned(&round->work);
}

static int collect(const struct coordinator_round *round, struct blobs *values,
                   struct file_list *list, struct error *err) {
    const struct job_plan *plan = round->plan;
    const Pb__WrittenFiles **reports = new_array(plan->member_count, sizeof *reports);
    int r = reports ? 0 : -ENOMEM;
    for (size_t i = 0; r == 0 && i < plan->member_count; i++) {
        size_t before = blobs_count(values);
        reports[i] = round->finished[i]->finished;
        r = blobs_from_message(round->ready[i]->ready->values, values);
        if (r == 0 && blobs_count(values) - before != plan->members[i].value_count)
            r = -EBADMSG;
    }
    r = r < 0 ? error_system(err, r, "gathering the members' values")
              : job_plan_collect_files(plan, reports, list, err);
    free(reports);
    return r;
}

static void pack_for_memory(struct coordinator_round *round, struct manifest_parts parts) {
    const struct save_plan *plan = &round->plan->plan;
    struct blobs names = {0};
    for (size_t i = 0; i < plan->files.count; i++)
        round->manifest.failed |= !blobs_add(
            &names, span_of(memory_name(plan->files.at[i].rank, plan->files.at[i].slot).text));
    Pb__Blobs message = blobs_to_message(&names);
    Pb__Files files = *parts.files;
    files.names = &message;
    parts.files = &files;
    manifest_pack(&parts, &round->manifest);
    blobs_free(&names);
}

static int commit_to_storage(const struct coordinator_round *round, struct manifest_parts parts,
                             struct error *err) {
    struct checkpoint_contents contents = {.files = round->plan->plan.files.at,
                                           .file_count = round->plan->plan.files.count,
                                           .manifest = parts,
                                           .pin = round->call ? round->call->pin : NULL};
    return round->coordinator->host->commit(round->destination, contents, err);
}

static bool goes_to_storage(const struct coordinator_round *round) {
    return !round->call || round->call->action == PB__ROOT_CALL__ACTION__SAVE;
}

/* On a worker thread: builds the manifest from the members' reports, and commits it to storage,
 * packs it for a snapshot, or both. */
static void commit(struct work *work) {
    struct coordinator_round *round = round_of(work);
    const struct job_plan *plan = round->plan;
    struct error *err = &round->work_error;
    struct blobs values = {0};
    struct file_list list = {0};
    int r = collect(round, &values, &list, err);
    if (r == 0)
        r = job_plan_pack(round->plan, err);
    Pb__Files files = PB__FILES__INIT;
    files.n_sizes = files.n_data_offsets = list.sizes.count;
    files.sizes = list.sizes.at;
    files.data_offsets = list.data_offsets.at;
    files.n_checksums = list.checksums.count;
    files.checksums = list.checksums.at;
    struct manifest_parts parts = {round->id,       plan->world_size, BLOCK_SIZE_DEFAULT,
                                   &plan->sections, &files,           &values};
    if (r == 0 && round->destination)
        r = commit_to_storage(round, parts, err);
    else if (round->destination)
        round->coordinator->host->cancel_commit(round->destination);
    if (r == 0 && round->kept)
        pack_for_memory(round, parts);
    blobs_free(&values);
    file_list_free(&list);
    round->work_result = r;
}

static void committed(struct work *work) {
    struct coordinator_round *round = round_of(work);
    const struct coordinator *coordinator = round->coordinator;
    struct error ignored;
    round->kept = round->kept && round->work_result == 0 && !round->manifest.failed &&
                  round->state.phase == ROUND_COMMITTING &&
                  coordinator->host->keep_manifest(coordinator->context, round->id,
                                                   buffer_span(&round->manifest), &ignored) == 0;
    end_task(round, EVENT_COMMITTED, EVENT_COMMIT_FAILED);
}

/* Every member has finished. A dry run, or a snapshot that some member could not keep, has nothing
 * to commit. */
void task_commit(struct coordinator_round *round) {
    const struct coordinator *coordinator = round->coordinator;
    round->kept = uses_snapshot_policy(round) && coordinator->policy.options.memory;
    round->work_result = round->kept ? snapshot_policy_check_memory(round, &round->work_error) : 0;
    for (size_t i = 0; i < coordinator->members.count; i++)
        round->kept &= (bool)round->ready[i]->ready->kept;
    if (round->work_result == 0 && (goes_to_storage(round) ? open_destination(round) : round->kept))
        submit(round, commit, committed);
    else
        committed(&round->work);
}
