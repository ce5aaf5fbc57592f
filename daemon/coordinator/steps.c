/* The coordinator's own steps in a round: planning and committing. */
#include "common/repo/checkpoint.h"
#include "common/repo/open.h"
#include "common/tensor/piece.h"
#include "daemon/coordinator/internal.h"
#include "daemon/coordinator/offers.h"

static struct agenda *agenda_of(struct work *work) {
    return CONTAINER_OF(work, struct agenda, work);
}

static void submit(struct agenda *agenda, void (*run)(struct work *), void (*done)(struct work *)) {
    agenda->work = (struct work){.run = run, .done = done};
    agenda->working = true;
    agenda->coordinator->host->submit(agenda->coordinator->context, &agenda->work);
}

static void answer(struct agenda *agenda, enum round_event_kind success,
                   enum round_event_kind failure) {
    agenda->working = false;
    agenda_step(agenda, agenda->work_result < 0 ? failure : success, NO_INDEX, &agenda->work_error);
}

static bool open_destination(struct agenda *agenda) {
    const struct coordinator *coordinator = agenda->coordinator;
    agenda->work_result = coordinator->host->destination(coordinator->context, agenda->sequence,
                                                         &agenda->destination, &agenda->work_error);
    return agenda->work_result == 0;
}

/* The export stays, since the loop watches its progress. */
static void close_destination(struct destination *destination) {
    commit_free(destination->commit);
    store_unref(destination->store);
    free(destination->file);
}

static void identify(struct work *work) {
    struct agenda *agenda = agenda_of(work);
    struct checkpoint_stamp stamp = {0};
    agenda->work_result = checkpoint_stamp(agenda->destination.store, agenda->destination.file,
                                           &stamp, &agenda->work_error);
    agenda->id = stamp.id;
    close_destination(&agenda->destination);
}

static void build(struct work *work) {
    struct agenda *agenda = agenda_of(work);
    agenda->work_result = job_plan_build(agenda->plan, agenda->joined, &agenda->work_error);
}

static void planned(struct work *work) {
    struct agenda *agenda = agenda_of(work);
    struct coordinator *coordinator = agenda->coordinator;
    if (agenda->work_result == 0 && agenda->plan && agenda->plan != coordinator->plan &&
        agenda->round.phase == ROUND_PLANNING) {
        job_plan_unref(coordinator->plan);
        coordinator->plan = job_plan_ref(agenda->plan);
        coordinator->plan_serial++;
    }
    answer(agenda, EVENT_PLANNED, EVENT_FAILED);
}

static bool plan_still_holds(const struct coordinator *coordinator) {
    for (size_t i = 0; coordinator->plan && i < coordinator->members.count; i++) {
        const struct member *member = &coordinator->members.at[i];
        if (coordinator->plan->members[member->position].layout != member->layout)
            return false;
    }
    return coordinator->plan;
}

/* Returns 1 if the plan is yet to be built. */
static int prepare_save(struct agenda *agenda, struct error *err) {
    struct coordinator *coordinator = agenda->coordinator;
    size_t count = coordinator->members.count;
    for (size_t i = 0; i < count; i++)
        if (!coordinator->members.at[i].layout)
            return error_set(err, -EBADMSG, "node %s has sent no layout",
                             coordinator->members.at[i].node);
    bool cached = plan_still_holds(coordinator) && job_plan_fits(coordinator->plan, agenda->joined);
    agenda->id = coordinator->first_id;
    agenda->id.save += agenda->sequence + 1;
    agenda->plan =
        cached ? job_plan_ref(coordinator->plan) : job_plan_new(count, coordinator->world_size);
    if (!agenda->plan)
        return error_memory(err);
    for (size_t i = 0; !cached && i < count; i++) {
        const struct member *member = &coordinator->members.at[i];
        agenda->plan->members[member->position].layout = shared_layout_ref(member->layout);
    }
    return !cached;
}

void agenda_plan(struct agenda *agenda) {
    agenda->ready = new_array(agenda->coordinator->members.count, sizeof *agenda->ready);
    agenda->finished = new_array(agenda->coordinator->members.count, sizeof *agenda->finished);
    struct error *err = &agenda->work_error;
    agenda->work_result = !agenda->ready || !agenda->finished      ? error_memory(err)
                          : agenda->call && !agenda->call->reading ? ledger_plan(agenda, err)
                                                                   : 0;
    if (agenda->work_result == 0 && agenda->call &&
        agenda->call->action == PB__ROOT_CALL__ACTION__FIND)
        agenda->work_result = offers_make(agenda->joined, agenda->round.member_count,
                                          agenda->call->step, &agenda->offers, err);
    if (agenda->work_result < 0) {
        planned(&agenda->work);
        return;
    }
    if (agenda->round.is_load) {
        /* A load from a snapshot has come with its id. */
        if (!agenda->call && !agenda->id.daemon && open_destination(agenda))
            submit(agenda, identify, planned);
        else
            planned(&agenda->work);
        return;
    }
    agenda->work_result = prepare_save(agenda, &agenda->work_error);
    if (agenda->work_result > 0)
        submit(agenda, build, planned);
    else
        planned(&agenda->work);
}

static int collect(const struct agenda *agenda, struct blobs *values, struct file_list *list,
                   struct error *err) {
    const struct job_plan *plan = agenda->plan;
    const Pb__WrittenFiles **reports = new_array(plan->member_count, sizeof *reports);
    int r = reports ? 0 : -ENOMEM;
    for (size_t i = 0; r == 0 && i < plan->member_count; i++) {
        size_t before = blobs_count(values);
        reports[i] = agenda->finished[i]->files;
        r = blobs_from_message(agenda->ready[i]->values, values);
        if (r == 0 && blobs_count(values) - before != plan->members[i].value_count)
            r = -EBADMSG;
    }
    r = r < 0 ? error_system(err, r, "gathering the members' values")
              : job_plan_collect_files(plan, reports, list, err);
    free(reports);
    return r;
}

static int export_committed(const struct agenda *agenda, struct error *err) {
    const struct destination *destination = &agenda->destination;
    struct checkpoint_index *checkpoint_index = NULL;
    int r = checkpoint_open(destination->store, NULL, &checkpoint_index, err);
    if (r == 0)
        r = export_run(destination->export, destination->store, checkpoint_index, err);
    if (r < 0)
        error_prefix(err, "%s is durable, but its export failed", destination->store->path);
    checkpoint_index_unref(checkpoint_index);
    return r;
}

static void pack_for_memory(struct agenda *agenda, struct manifest_parts parts) {
    const struct save_plan *plan = &agenda->plan->plan;
    struct blobs names = {0};
    for (size_t i = 0; i < plan->files.count; i++)
        agenda->manifest.failed |= !blobs_add(
            &names, span_of(memory_name(plan->files.at[i].rank, plan->files.at[i].slot).text));
    Pb__Blobs message = blobs_to_message(&names);
    Pb__Files files = *parts.files;
    files.names = &message;
    parts.files = &files;
    manifest_pack(&parts, &agenda->manifest);
    blobs_free(&names);
}

static int commit_to_storage(const struct agenda *agenda, struct manifest_parts parts,
                             struct error *err) {
    const struct destination *destination = &agenda->destination;
    if (!destination->commit)
        return error_set(err, -EBADMSG,
                         "the members reported their files before the save had begun");
    struct checkpoint_contents contents = {
        .files = agenda->plan->plan.files.at,
        .file_count = agenda->plan->plan.files.count,
        .manifest = parts,
        .pin = agenda->call ? agenda->call->pin : NULL,
        /* The root may have been made for this job, at another time than the step's folder. */
        .new_folders = MAX(destination->created_levels, agenda->call ? 2 : 0),
    };
    return checkpoint_commit(destination->commit, &contents, err);
}

static bool goes_to_storage(const struct agenda *agenda) {
    return !agenda->call || agenda->call->action == PB__ROOT_CALL__ACTION__SAVE;
}

static void commit(struct work *work) {
    struct agenda *agenda = agenda_of(work);
    const struct job_plan *plan = agenda->plan;
    struct error *err = &agenda->work_error;
    struct blobs values = {0};
    struct file_list list = {0};
    int r = collect(agenda, &values, &list, err);
    if (r == 0)
        r = job_plan_pack(agenda->plan, err);
    Pb__Files files = PB__FILES__INIT;
    files.n_sizes = files.n_data_offsets = list.sizes.count;
    files.sizes = list.sizes.at;
    files.data_offsets = list.data_offsets.at;
    files.n_checksums = list.checksums.count;
    files.checksums = list.checksums.at;
    struct manifest_parts parts = {agenda->id,      plan->world_size, BLOCK_SIZE_DEFAULT,
                                   &plan->sections, &files,           &values};
    if (r == 0 && goes_to_storage(agenda))
        r = commit_to_storage(agenda, parts, err);
    if (r < 0 && agenda->destination.commit)
        commit_cancel(agenda->destination.store, &checkpoint_format, agenda->id, NULL);
    if (r == 0 && agenda->held)
        pack_for_memory(agenda, parts);
    blobs_free(&values);
    file_list_free(&list);
    if (r == 0 && agenda->destination.export)
        r = export_committed(agenda, err);
    close_destination(&agenda->destination);
    agenda->work_result = r;
}

static void committed(struct work *work) {
    struct agenda *agenda = agenda_of(work);
    const struct coordinator *coordinator = agenda->coordinator;
    struct error ignored;
    agenda->held = agenda->held && agenda->work_result == 0 && !agenda->manifest.failed &&
                   agenda->round.phase == ROUND_COMMITTING &&
                   coordinator->host->keep(coordinator->context, agenda->id,
                                           buffer_span(&agenda->manifest), &ignored) == 0;
    answer(agenda, EVENT_COMMITTED, EVENT_COMMIT_FAILED);
}

void agenda_commit(struct agenda *agenda) {
    const struct coordinator *coordinator = agenda->coordinator;
    agenda->held = agenda->call && !agenda->call->reading && coordinator->ledger.options.memory;
    agenda->work_result = agenda->held ? ledger_check_room(agenda, &agenda->work_error) : 0;
    for (size_t i = 0; i < coordinator->members.count; i++)
        agenda->held &= (bool)agenda->ready[i]->held;
    if (agenda->work_result == 0 &&
        (goes_to_storage(agenda) ? open_destination(agenda) : agenda->held))
        submit(agenda, commit, committed);
    else
        committed(&agenda->work);
}
