#include "daemon/member/rooted.h"

#include "common/base/machine.h"
#include "daemon/peer/peers.h"
#include "daemon/snapshot/depot.h"
#include "daemon/snapshot/maintenance.h"
#include "daemon/snapshot/shelf.h"

bool rooted_in_memory(const struct part *part) {
    return part->root && (part->root->action == PB__ROOT_CALL__ACTION__SNAPSHOT ||
                          part->root->action == PB__ROOT_CALL__ACTION__DRY_RUN);
}

bool rooted_claims(const struct part *part) {
    return part->root && !part->root->reading;
}

int rooted_accept(struct part *part, const struct call *call, struct error *err) {
    const Pb__RootCall *root = call->message->call->root;
    if (!root_calls_agree(root, part->root))
        return error_set(err, -EINVAL,
                         "it is at another step than the other ranks; every rank must make the "
                         "same calls");
    bool resumes = root && root->action >= PB__ROOT_CALL__ACTION__FIND;
    if (resumes != (part->kind == &part_resume) || (root && part->kind == &part_load) ||
        (root && (root->action > PB__ROOT_CALL__ACTION__ADOPT ||
                  (root->reading && !resumes && root->action != PB__ROOT_CALL__ACTION__DRY_RUN) ||
                  root->step < -resumes)))
        return error_set(err, -EBADMSG, "a call of a root is malformed");
    if (root && !call->trainer->root)
        return call->trainer->root_error.code ? error_copy(err, &call->trainer->root_error)
                                              : error_set(err, -EINVAL, "it has not opened a root");
    return root && *root->pin ? pin_check(root->pin, err) : 0;
}

/* One at a time: then two staging buffers a rank are enough, and they end in order. */
static bool follows_a_snapshot(const struct part *part) {
    const struct part *other;
    TAILQ_FOREACH(other, &part->job->parts, link)
        if (other->sequence < part->sequence && !other->retired && rooted_in_memory(other))
            return rooted_in_memory(part);
    return false;
}

/* The step that a save's folder is named after, or -1. */
static int64_t step_of_folder(const struct part *save) {
    const char *slash = strrchr(save->turn.store->path, '/');
    return slash ? step_of_name(slash + 1) : -1;
}

static bool is_plain_save_to(const struct part *part, const char *root) {
    if (part->kind != &part_save || part->root || !part->planned || part->ended)
        return false;
    const char *path = part->turn.store->path;
    return step_of_folder(part) >= 0 &&
           span_equal((struct span){(const uint8_t *)path, (size_t)(strrchr(path, '/') - path)},
                      span_of(root));
}

/* A plain save into the root may be in flight, even one of a job that has died. */
static const struct part *earlier_plain_save(const struct part *finding) {
    const struct job *job;
    const struct part *other;
    TAILQ_FOREACH(job, &finding->job->daemon->jobs, link)
        TAILQ_FOREACH(other, &job->parts, link)
            if (other->times.called <= finding->times.called &&
                is_plain_save_to(other, finding->turn.store->path))
                return other;
    return NULL;
}

static bool is_finding(const struct part *part) {
    return part->root->action == PB__ROOT_CALL__ACTION__FIND;
}

/* The vault of the root that the part's ranks have open, whoever has claimed it; or NULL. */
static struct vault *vault_of_root(const struct part *part) {
    const struct trainer *trainer = part->calls.at[0]->trainer;
    return trainer && trainer->root
               ? vault_find(part->job->daemon, trainer->root->device, trainer->root->inode)
               : NULL;
}

uint64_t rooted_progress_ms(const struct part *part) {
    const struct vault *vault = part->joined ? part->job->vault : vault_of_root(part);
    const struct part *save = is_finding(part) ? earlier_plain_save(part) : NULL;
    return MAX(part->job->progress_ms,
               MAX(vault ? vault->progress_ms : 0, save ? save->job->progress_ms : 0));
}

static void task_done(struct root_task *task) {
    struct part *part = task->context;
    part->working = false;
    part->progress_ms = now_ms();
    if (task->error.code)
        part_fail(part, &task->error);
    part_advance(part);
}

void rooted_queue_task(struct part *part) {
    part->task.call = part->root;
    part->task.done = task_done;
    part->task.context = part;
    part->working = true;
    maintenance_queue(part->job->vault->maintenance, &part->task);
}

static void run_reader_scan(struct work *work) {
    struct part *part = CONTAINER_OF(work, struct part, scanning);
    struct root_task *task = &part->task;
    struct lease_request request = {.timeout_ms = part->job->timeout_ms,
                                    .cancelled = &task->cancelled};
    if (lease_await_closing(part->turn.store, &request, &task->error) == 0)
        root_scan(part->turn.store, &task->steps, &task->error);
}

static void reader_scanned(struct work *work) {
    task_done(&CONTAINER_OF(work, struct part, scanning)->task);
}

/* A reader lets a job that has just ended write its last step. */
static int await_flush(const struct part *part) {
    const struct vault *vault = is_finding(part) ? vault_of_root(part) : NULL;
    return vault && !vault_is_live(vault) && !vault_is_settled(vault) ? -EAGAIN : 0;
}

static int claim(struct part *part, struct error *err) {
    struct job *job = part->job;
    const struct root *root = part->calls.at[0]->trainer->root;
    int r = root ? vault_claim(job, root, err)
                 : error_set(err, -ECANCELED, "the root was closed during the call");
    if (r != 0 || job->ranks.count == job->world_size ||
        (!root->options.memory && TAILQ_EMPTY(&job->vault->shelf)))
        return r;
    return depot_open(job->vault, peers_reach(job).listen, 0, err);
}

/* Starts what rank 0's node must do on storage before it joins. Returns false if there is nothing.
 */
static bool prepare_root(struct part *part) {
    part->root_prepared = true;
    if (!rooted_claims(part)) {
        part->working = is_finding(part);
        part->task.context = part;
        part->scanning = (struct work){.run = run_reader_scan, .done = reader_scanned};
        if (part->working)
            work_submit(part->job->daemon->workers, &part->scanning);
        return part->working;
    }
    const struct maintenance *maintenance = part->job->vault->maintenance;
    if (is_finding(part))
        part->task.kind = TASK_SCAN;
    else if (part->kind == &part_save && !maintenance_ready(maintenance))
        part->task.kind = TASK_PREPARE;
    else if (!maintenance_lease(maintenance))
        part->task.kind = TASK_ACQUIRE;
    else
        return false;
    rooted_queue_task(part);
    return true;
}

bool rooted_may_join(struct part *part) {
    if (!part->root || part->working)
        return !part->root;
    struct error err;
    int r = rooted_claims(part) ? claim(part, &err) : await_flush(part);
    /* The last flush of a broken job waits for its rounds, so none of them may wait for that. */
    if (r == -EAGAIN && part->job->broken_from != UINT64_MAX)
        r = error_copy(&err, &part->job->broken);
    part->awaiting = r == -EAGAIN                                   ? "the flush of an earlier job"
                     : follows_a_snapshot(part)                     ? "the snapshot before it"
                     : is_finding(part) && earlier_plain_save(part) ? "an earlier save"
                                                                    : NULL;
    if (r < 0 && r != -EAGAIN)
        part_fail(part, &err);
    if (r < 0 || part->awaiting)
        return false;
    return !part_has_rank_0(part) || part->root_prepared || !prepare_root(part);
}

/* The caller frees `steps` and the join's list. */
static bool list_stored(const vec_steps *stored, Pb__RootJoin *join, Pb__Step **steps) {
    *steps = new_array(stored->count, sizeof **steps);
    join->stored = new_array(stored->count, sizeof *join->stored);
    for (size_t i = 0; *steps && join->stored && i < stored->count; i++) {
        Pb__Step *step = &(*steps)[i];
        pb__step__init(step);
        step->step = stored->at[i].step;
        if (stored->at[i].kind != STEP_UNREADABLE)
            step->id = to_binary(checkpoint_id_span(&stored->at[i].id));
        if (stored->at[i].kind != STEP_ABSENT)
            join->stored[join->n_stored++] = step;
    }
    return *steps && join->stored;
}

int rooted_join(struct part *part, Pb__Report *report, struct error *err) {
    struct vault *vault = part->job->vault;
    Pb__RootJoin join = PB__ROOT_JOIN__INIT;
    Pb__Inventory inventory = PB__INVENTORY__INIT;
    Pb__Step *steps = NULL;
    bool ok = true;
    report->root = part->root ? &join : NULL;
    join.call = (Pb__RootCall *)part->root;
    if (rooted_claims(part)) {
        struct reach reach = peers_reach(part->job);
        join.options = &vault->root.options;
        join.needs_roster = vault->roster_due;
        join.host = (char *)reach.advertised;
        join.port = depot_port(vault);
        join.plain = reach.plain;
    }
    if (part->root && is_finding(part)) {
        join.inventory = &inventory;
        join.root_id = part->task.root_id;
        ok = (!rooted_claims(part) || shelf_list(vault, &inventory)) &&
             list_stored(&part->task.steps, &join, &steps);
    }
    if (ok)
        part_report(part, report);
    report->root = NULL;
    inventory_clear(&inventory);
    free(join.stored);
    free(steps);
    return ok ? 0 : error_memory(err);
}

void rooted_wake(struct daemon *daemon) {
    struct job *job;
    struct part *part;
    TAILQ_FOREACH(job, &daemon->jobs, link)
        TAILQ_FOREACH(part, &job->parts, link)
            if (part->awaiting)
                part_advance(part);
}

bool rooted_busy_steps(const struct job *job, vec_u64 *steps) {
    for (const struct part *part = job ? TAILQ_FIRST(&job->parts) : NULL; part;
         part = TAILQ_NEXT(part, link)) {
        if (part->kind == &part_save && !part->ended && !rooted_in_memory(part) &&
            !vec_push(steps, (uint64_t)step_of_folder(part)))
            return false;
    }
    return true;
}

static struct piece *piece_of(struct stream *stream) {
    const struct stream_files *files = &stream->files;
    Pb__Piece record = PB__PIECE__INIT;
    record.rank = files->rank;
    record.n_slots = record.n_sizes = files->file_count;
    record.slots = new_array(files->file_count, sizeof *record.slots);
    record.sizes = new_array(files->file_count, sizeof *record.sizes);
    record.checksums = files->checksums;
    record.n_checksums = files->stream_size / BLOCK_SIZE_DEFAULT;
    struct piece *piece = NULL;
    struct hash *hashes = new_array(files->file_count, sizeof *hashes);
    record.hashes = (ProtobufCBinaryData){files->file_count * sizeof *hashes, (uint8_t *)hashes};
    if (record.slots && record.sizes && hashes) {
        for (size_t i = 0; i < files->file_count; i++) {
            hashes[i] = stream_files_hash(files, i);
            record.slots[i] = files->rank_files->files.at[i].slot;
            record.sizes[i] = files->rank_files->files.at[i].size;
        }
        struct staging_buffer *staging = stream->lease->staging;
        stream->lease->staging = NULL;
        piece = piece_new(&record, staging);
    }
    free(hashes);
    free(record.slots);
    free(record.sizes);
    return piece;
}

bool rooted_shelve(struct part *part) {
    struct vault *vault = part->job->vault;
    struct step_id step = {part->root->step, part->id};
    struct snapshot *snapshot = vault ? shelf_add(vault, step, part->job->world_size) : NULL;
    bool ok = snapshot;
    for (size_t i = 0; ok && i < part->stream_count; i++)
        ok = shelf_put(snapshot, piece_of(&part->streams[i]));
    return ok;
}

int rooted_add_manifest(struct job *job, struct checkpoint_id id, struct span manifest,
                        struct error *err) {
    struct snapshot *snapshot = job->vault ? shelf_find(job->vault, id) : NULL;
    if (!snapshot)
        return error_set(err, -ECANCELED, "the coordinator's own node has left the round");
    struct piece *piece = NULL;
    int r =
        piece_from_bytes(&job->daemon->staging_pool, snapshot->world_size, manifest, &piece, err);
    if (r < 0 || !shelf_put(snapshot, piece))
        return r < 0 ? r : error_memory(err);
    snapshot->label = maintenance_label(job->vault->maintenance);
    return 0;
}

void rooted_retire(struct part *part) {
    struct vault *vault = part->root ? part->job->vault : NULL;
    vec_free(&part->task.steps);
    part->awaiting = NULL;
    if (!vault || part->kind != &part_save)
        return;
    struct snapshot *snapshot = shelf_find(vault, part->id);
    /* Without a coordinator, nobody knows whether it has become complete. */
    if (snapshot && snapshot->pending && !part->job->abandoned)
        shelf_drop(vault, snapshot);
    if (part->root->action == PB__ROOT_CALL__ACTION__SAVE)
        maintenance_note_saved(vault->maintenance, part->failed || *part->root->pin);
    else if (part->root->action == PB__ROOT_CALL__ACTION__SNAPSHOT && !part->failed)
        ++*(part->skipped ? &vault->skipped : &vault->taken);
}
