#include "daemon/job/root_access.h"

#include "common/format/root_names.h"
#include "daemon/core/member/snapshot_list.h"
#include "daemon/job/save.h"
#include "daemon/rpc/peers.h"
#include "daemon/snapshot/buffers.h"
#include "daemon/snapshot/server.h"

static bool is_well_formed(const Pb__RootCall *root, enum round_kind kind) {
    if (!root)
        return kind != KIND_RESUME;
    bool resumes =
        root->action == PB__ROOT_CALL__ACTION__FIND || root->action == PB__ROOT_CALL__ACTION__ADOPT;
    if (resumes)
        return kind == KIND_RESUME && root->step >= -1;
    return kind == KIND_SAVE && (unsigned)root->action <= PB__ROOT_CALL__ACTION__DRY_RUN &&
           root->step >= 0 && (!root->reading || root->action == PB__ROOT_CALL__ACTION__DRY_RUN);
}

int root_access_check_call(const struct round *round, const struct call *call, struct error *err) {
    const Pb__RootCall *root = call->body->root;
    if (!root_calls_agree(root, round->core.root))
        return error_set(err, -EINVAL,
                         "it is at another step than the other ranks; every rank must make the "
                         "same calls");
    if (!is_well_formed(root, round->core.kind))
        return error_set(err, -EBADMSG, "a call of a root is malformed");
    if (root && !call->trainer->root)
        return call->trainer->root_error.code ? error_copy(err, &call->trainer->root_error)
                                              : error_set(err, -EINVAL, "it has not opened a root");
    return root && *root->pin ? pin_check(root->pin, err) : 0;
}

static bool is_finding(const struct round *round) {
    return member_round_has_action(&round->core, PB__ROOT_CALL__ACTION__FIND);
}

/* Whether the round saves to a step's folder in the root, without being a call of the root. */
static bool is_plain_save_to(const struct round *round, const char *root) {
    const struct member_round *core = &round->core;
    if (!member_round_is_open_save(core) || core->root || core->state.reached < MEMBER_COPYING ||
        core->step < 0)
        return false;
    const char *path = round->folder.store->path;
    return span_equal((struct span){(const uint8_t *)path, (size_t)(strrchr(path, '/') - path)},
                      span_of(root));
}

/* A resume waits for a plain save into its root, even for one of a job that has died. */
static const struct round *earlier_plain_save(const struct round *round) {
    const struct job *job;
    const struct member_round *each;
    if (is_finding(round))
        TAILQ_FOREACH(job, &round->job->jobs->all, in_jobs)
            ROUNDS_FOREACH(each, job)
                if (round_of(each)->times.called <= round->times.called &&
                    is_plain_save_to(round_of(each), round->folder.store->path))
                    return round_of(each);
    return NULL;
}

/* The snapshot cache of the root that the round's ranks have open, whichever job has claimed it. */
static struct snapshot_cache *find_cache(const struct round *round) {
    const struct trainer *trainer = round->calls.at[0]->trainer;
    return trainer && trainer->root
               ? cache_find(round->job->jobs->caches, trainer->root->device, trainer->root->inode)
               : NULL;
}

uint64_t root_access_progress_ms(const struct round *round) {
    const struct snapshot_cache *cache =
        round->core.state.reached >= MEMBER_JOINED ? job_cache(round->job) : find_cache(round);
    const struct round *save = earlier_plain_save(round);
    return MAX(round->job->progress_ms,
               MAX(cache ? cache->progress_ms : 0, save ? save->job->progress_ms : 0));
}

static void task_done(struct root_task *task) {
    struct round *round = CONTAINER_OF(task, struct round, root_task);
    round->working = false;
    if (task->error.code)
        round_fail(round, &task->error);
    round_note_progress(round);
}

void root_access_queue_task(struct round *round, enum root_task_kind kind) {
    round->root_task.kind = kind;
    round->root_task.call = round->core.root;
    round->root_task.done = task_done;
    round->working = true;
    maintenance_queue(job_cache(round->job)->maintenance, &round->root_task);
}

static void run_reader_scan(struct work *work) {
    struct round *round = CONTAINER_OF(work, struct round, reader_scan);
    struct root_task *task = &round->root_task;
    struct lease_request request = {.timeout_ms = round->job->member.job.timeout_ms,
                                    .cancelled = &task->cancelled};
    if (lease_await_closing(round->folder.store, &request, &task->error) == 0)
        root_scan(round->folder.store, &task->steps, &task->error);
}

static void reader_scanned(struct work *work) {
    task_done(&CONTAINER_OF(work, struct round, reader_scan)->root_task);
}

/* A reader lets a job that has just ended write its last step. Returns -EAGAIN until it has. */
static int await_flush(const struct round *round) {
    const struct snapshot_cache *cache = is_finding(round) ? find_cache(round) : NULL;
    return cache && !cache_policy_is_live(&cache->policy) && !cache_policy_is_idle(&cache->policy)
               ? -EAGAIN
               : 0;
}

/* Returns -EAGAIN while an earlier job's snapshots are being flushed. */
static int claim(struct round *round, struct error *err) {
    struct job *job = round->job;
    const struct root *root = round->calls.at[0]->trainer->root;
    int r = root ? cache_claim(job->jobs->caches, root, &job->member, &job->link.host, err)
                 : error_set(err, -ECANCELED, "the root was closed during the call");
    bool has_other_nodes = job->member.ranks.count < job->member.job.world_size;
    if (r != 0 || !has_other_nodes ||
        (!root->options.memory && TAILQ_EMPTY(&job->member.cache->snapshots)))
        return r;
    return snapshot_server_open(job_cache(job), peers_reach(&job->link).listen, 0, err);
}

/* Starts what rank 0's node must do on storage before it joins, if there is anything. */
static void start_first_task(struct round *round) {
    round->root_prepared = true;
    if (!member_round_claims_root(&round->core)) {
        round->working = is_finding(round);
        round->reader_scan = (struct work){.run = run_reader_scan, .done = reader_scanned};
        if (round->working)
            work_submit(round->job->node->workers, &round->reader_scan);
        return;
    }
    const struct maintenance *maintenance = job_cache(round->job)->maintenance;
    if (is_finding(round))
        root_access_queue_task(round, TASK_SCAN);
    else if (round->core.kind == KIND_SAVE && !maintenance_ready(maintenance))
        root_access_queue_task(round, TASK_PREPARE);
    else if (!maintenance_lease(maintenance))
        root_access_queue_task(round, TASK_ACQUIRE);
}

bool root_access_prepare(struct round *round) {
    const struct member *member = &round->job->member;
    if (!round->core.root || round->working)
        return !round->core.root;
    struct error err;
    int r = member_round_claims_root(&round->core) ? claim(round, &err) : await_flush(round);
    /* The last flush of a broken job waits for its rounds, so none of them may wait for the flush.
     */
    if (r == -EAGAIN && member_is_broken(member))
        r = error_copy(&err, &member->broken);
    round->awaiting = r == -EAGAIN                                  ? "the flush of an earlier job"
                      : member_round_follows_snapshot(&round->core) ? "the snapshot before it"
                      : earlier_plain_save(round)                   ? "an earlier save"
                                                                    : NULL;
    if (r < 0 && r != -EAGAIN)
        round_fail(round, &err);
    if (r < 0 || round->awaiting)
        return false;
    if (round_has_rank_0(round) && !round->root_prepared)
        start_first_task(round);
    return !round->working;
}

void root_access_join(struct round *round, Pb__Joined joined) {
    struct root_facts facts = {PB__ROOT_JOIN__INIT, &round->root_task.steps};
    if (member_round_claims_root(&round->core)) {
        struct snapshot_cache *cache = job_cache(round->job);
        struct reach reach = peers_reach(&round->job->link);
        facts.join.options = &cache->root.options;
        facts.join.needs_servers = cache->needs_servers;
        facts.join.host = (char *)reach.advertised;
        facts.join.port = snapshot_server_port(cache);
        facts.join.plain = reach.plain;
    }
    facts.join.root_id = round->root_task.root_id;
    if (!member_round_join(&round->core, joined, facts))
        round_fail_for_memory(round);
}

bool root_access_keep_snapshot(struct round *round) {
    struct member *member = &round->job->member;
    struct step_id step = {round->core.step, round->core.id};
    struct snapshot *snapshot =
        member->cache ? snapshots_add(member->cache, step, member->job.world_size) : NULL;
    bool ok = snapshot;
    for (size_t i = 0; ok && i < round->streams.count; i++) {
        struct stream *stream = &round->streams.at[i];
        struct staging_buffer *staging = stream->allocation->staging;
        stream->allocation->staging = NULL;
        ok = snapshot_add_buffer(snapshot, snapshot_buffer_of_stream(&stream->files, staging));
    }
    return ok;
}

void root_access_release(struct round *round) {
    struct snapshot_cache *cache = job_cache(round->job);
    vec_free(&round->root_task.steps);
    round->awaiting = NULL;
    if (!cache || round->core.kind != KIND_SAVE)
        return;
    bool failed = round_has_failed(round);
    if (member_round_has_action(&round->core, PB__ROOT_CALL__ACTION__SAVE))
        maintenance_note_saved(cache->maintenance, failed || *round->core.root->pin);
    else if (member_round_has_action(&round->core, PB__ROOT_CALL__ACTION__SNAPSHOT) && !failed)
        ++*(round->save->skipped ? &cache->counters.skipped : &cache->counters.taken);
}
