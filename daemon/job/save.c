/* A save on this node, to storage or to memory. */
#include "daemon/job/save.h"

#include "common/base/machine.h"
#include "daemon/job/calls.h"
#include "daemon/job/frozen_files.h"
#include "daemon/job/preallocation.h"
#include "daemon/job/root_access.h"
#include "daemon/job/statistics.h"
#include "daemon/job/streams.h"
#include "daemon/runtime/warnings.h"
#include "daemon/snapshot/memory_store.h"

static bool open_save(struct round *round) {
    return (round->save = calloc(1, sizeof *round->save));
}

void save_add_call(struct save *save, uint32_t created_levels, struct export *export) {
    save->created_levels = MAX(save->created_levels, MIN(created_levels, 256));
    if (save->export)
        export_free(export);
    else
        save->export = export;
}

static bool in_memory(const struct round *round) {
    return member_round_in_memory(&round->core);
}

/* Whether the job keeps snapshots of this save's root. */
static bool takes_snapshots(const struct round *round) {
    const struct snapshot_cache *cache = job_cache(round->job);
    return member_round_claims_root(&round->core) && cache && cache->root.options.memory;
}

/* ---- Joining: the coordinator gets the ranks' layouts, unless they are unchanged ---- */

static void join(struct round *round) {
    struct member *member = &round->job->member;
    struct rank_layout *ranks = new_array(round->calls.count, sizeof *ranks);
    for (size_t i = 0; ranks && i < round->calls.count; i++) {
        const struct call *call = round->calls.at[i];
        ranks[i] = (struct rank_layout){call->rank, call->layout, call->body->save->digests,
                                        call->body->save->n_digests};
    }
    struct buffer layout = {0};
    vec_u64 digests = {0};
    struct error err;
    int r = ranks ? node_layout_update(&member->layout, ranks, round->calls.count, &layout, &err)
                  : error_memory(&err);
    if (r == 0 && !node_layout_merge_digests(member->layout, ranks, &digests)) {
        /* The coordinator does not get this layout, so the next save must send it. */
        node_layout_free(member->layout);
        member->layout = NULL;
        r = error_memory(&err);
    }
    Pb__Joined joined = PB__JOINED__INIT;
    joined.layout = to_binary(buffer_span(&layout));
    joined.digests = digests.at;
    joined.n_digests = digests.count;
    if (r == 0)
        root_access_join(round, joined);
    else
        round_fail(round, &err);
    buffer_free(&layout);
    vec_free(&digests);
    free(ranks);
}

/* ---- Starting: each rank gets a stream and a staging buffer ---- */

static int make_streams(struct round *round, struct error *err) {
    struct node_plan *plan = round->job->member.plan;
    if (!plan)
        return error_set(err, -EBADMSG, "the coordinator sent no plan");
    round->save->plan = node_plan_ref(plan);
    if (!streams_allocate(round, round->calls.count))
        return error_memory(err);
    for (size_t i = 0; i < round->calls.count; i++) {
        struct call *call = round->calls.at[i];
        struct stream *stream = &round->streams.at[i];
        const struct rank_files *files = &plan->ranks[i].files;
        if (!stream_files_init_write(&stream->files, round->folder.store, files, round->core.id,
                                     call->rank))
            return error_memory(err);
        stream->files.in_memory = in_memory(round);
        *stream->allocation = (struct allocation){.rank = call->rank, .wanted = files->stream_size};
        call->stream = files->stream_size ? stream : NULL;
        call->pieces = pieces_span(&files->pieces);
    }
    return 0;
}

static uint64_t staged_bytes(const struct round *round) {
    uint64_t size = 0;
    for (size_t i = 0; i < round->streams.count; i++)
        size += round->streams.at[i].files.stream_size;
    return size;
}

/* Snapshots need room for two, since the newest one stays whole until the next one is. */
static int check_budget(const struct round *round, struct error *err) {
    uint64_t needed = 2 * staged_bytes(round), limit = round->job->jobs->staging_pool->budget;
    if (!in_memory(round) || !takes_snapshots(round) || needed <= limit)
        return 0;
    return error_set(err, -ENOMEM,
                     "snapshots need %s of memory on this node, for two of them, and dcpd may use "
                     "%s; raise --memory (DCPD_MEMORY), or take no snapshots",
                     show_size(round_up(needed, MIB)).text, show_size(limit).text);
}

static bool follows_unwritten_save(const struct round *round) {
    const struct member_round *earlier;
    ROUNDS_FOREACH(earlier, round->job)
        if (earlier->sequence < round->core.sequence && member_round_is_open_save(earlier) &&
            earlier->state.reached != MEMBER_FINISHED && !member_round_in_memory(earlier))
            return true;
    return false;
}

static void warn_if_training_waits(struct round *round) {
    struct job *job = round->job;
    const struct staging_pool *pool = job->jobs->staging_pool;
    if (pool->limit < MIN(staged_bytes(round), pool->budget))
        warn_once(
            &job->member, WARNING_OF_MEMORY,
            "training waits for storage on node %s: its share of a save is %s, and only %s of "
            "memory can be spared; give the job more memory",
            job->node->name, show_size(staged_bytes(round)).text, show_size(pool->limit).text);
    if (!round->streams.memory.waiting || !follows_unwritten_save(round))
        return;
    job->counters.waits++;
    job->node->metrics.fallbacks[FALLBACK_WAITED]++;
    warn_once(
        &job->member, WARNING_OF_WAITING,
        "training waits for storage on node %s: earlier saves are still being written, and "
        "fill --memory; save less often, or to faster storage (`dcpctl status` counts the waits)",
        job->node->name);
}

static void start(struct round *round, const Pb__Plan *plan) {
    (void)plan;
    struct error err;
    if (make_streams(round, &err) < 0 || check_budget(round, &err) < 0) {
        round_fail(round, &err);
        return;
    }
    if (member_round_claims_root(&round->core))
        memory_stores_withdraw(job_cache(round->job));
    round->streams.skipped = member_round_has_action(&round->core, PB__ROOT_CALL__ACTION__DRY_RUN);
    round->streams.kept = takes_snapshots(round) && !round->streams.skipped;
    if (round->streams.skipped)
        staging_pool_measure(round->job->jobs->staging_pool, &round->job->member);
    else
        streams_start(round, BLOCK_SIZE_DEFAULT);
    if (!in_memory(round))
        warn_if_training_waits(round);
}

/* ---- Copying and writing ---- */

static bool is_preallocating_dry_run(const struct round *round) {
    return member_round_has_action(&round->core, PB__ROOT_CALL__ACTION__DRY_RUN) &&
           round->core.root->prepare;
}

static void advance(struct round *round) {
    if (is_preallocating_dry_run(round))
        preallocation_try_transports(round);
    if (!in_memory(round))
        commit_begin_when_due(round);
    if (round->core.state.phase == MEMBER_READY && !round->times.written && streams_done(round)) {
        round->times.written = now_us();
        frozen_files_remember(round);
    }
}

static bool is_ready(const struct round *round) {
    return !round->streams.memory.waiting && streams_copied(round);
}

/* Saves to one folder finish, and so commit, in the order of their calls. */
static bool is_finished(const struct round *round) {
    return round->times.written && round->folder.held;
}

/* If the user has requested replicas, only the budget can make them fail, since free memory comes
 * and goes. */
static uint64_t memory_for_snapshots(const struct round *round) {
    const struct staging_pool *pool = round->job->jobs->staging_pool;
    const struct snapshot_cache *cache = job_cache(round->job);
    return cache && cache->root.options.replicas < 0 ? pool->limit : pool->budget;
}

static unsigned buffers_to_preallocate(const struct round *round) {
    if (!round->streams.kept && !is_preallocating_dry_run(round))
        return 0;
    return takes_snapshots(round) ? 2 : 1;
}

/* This node's shards are staged. The report has the values that go into the manifest. */
static bool report_ready(struct round *round) {
    preallocation_start(round, buffers_to_preallocate(round));
    struct blobs values = {0};
    bool ok = true;
    for (size_t i = 0; i < round->calls.count; i++) {
        const vec_u32 *chosen = &round->save->plan->ranks[i].values;
        for (size_t v = 0; ok && v < chosen->count; v++)
            ok = blobs_add(&values, blobs_get(&round->calls.at[i]->values, chosen->at[v]));
    }
    Pb__Blobs message = blobs_to_message(&values);
    Pb__Ready ready = PB__READY__INIT;
    ready.values = &message;
    ready.size = staged_bytes(round);
    ready.memory_limit = memory_for_snapshots(round);
    ready.kept = round->streams.kept;
    if (ok)
        round_send(round, REPORT(round->core.sequence, READY, ready, &ready));
    blobs_free(&values);
    return ok;
}

/* The save is staged on every node, so training goes on. */
static void all_ready(struct round *round, const Pb__AllReady *message) {
    (void)message;
    Pb__Staged staged = PB__STAGED__INIT;
    staged.sequence = round->core.sequence;
    for (size_t i = 0; i < round->calls.count; i++) {
        const struct call *call = round->calls.at[i];
        call_send(call, FROM_DAEMON(call->message->request, STAGED, staged, &staged));
    }
    statistics_count_staged(round);
}

/* This node's files are written. The report has their sizes and checksums, for the manifest that
 * the coordinator commits. */
static bool report_finished(struct round *round) {
    vec_u32 ranks = {0}, slots = {0}, checksums = {0};
    vec_u64 sizes = {0}, data_offsets = {0};
    bool ok = !round->streams.kept || root_access_keep_snapshot(round);
    for (size_t i = 0; ok && i < round->streams.count; i++) {
        const struct stream_files *files = &round->streams.at[i].files;
        ok = vec_append(&checksums, files->checksums, files->stream_size / BLOCK_SIZE_DEFAULT);
        for (size_t f = 0; ok && f < files->file_count; f++) {
            const struct shard_file *file = &files->rank_files->files.at[f];
            ok = vec_push(&ranks, files->rank) && vec_push(&slots, file->slot) &&
                 vec_push(&sizes, file->size) && vec_push(&data_offsets, file->header.count);
        }
    }
    Pb__WrittenFiles files = PB__WRITTEN_FILES__INIT;
    files.n_ranks = files.n_slots = files.n_sizes = files.n_data_offsets = ranks.count;
    files.ranks = ranks.at;
    files.slots = slots.at;
    files.sizes = sizes.at;
    files.data_offsets = data_offsets.at;
    files.checksums = checksums.at;
    files.n_checksums = checksums.count;
    if (ok)
        round_send(round, REPORT(round->core.sequence, FINISHED, finished, &files));
    vec_free(&ranks);
    vec_free(&slots);
    vec_free(&checksums);
    vec_free(&sizes);
    vec_free(&data_offsets);
    return ok;
}

/* ---- Ending ---- */

static void receive(struct round *round, const Pb__Order *order) {
    struct save *save = round->save;
    if (order->body_case == PB__ORDER__BODY_COMMIT_BEGUN)
        save->commit.begun_by_rank_0 = true;
    if (order->body_case != PB__ORDER__BODY_SUCCEEDED)
        return;
    const Pb__RoundSuccess *success = order->succeeded;
    if (success->differing.len)
        buffer_add(&save->differing, success->differing.data, success->differing.len);
    if (success->warnings.len)
        buffer_add(&round->job->member.warnings, success->warnings.data, success->warnings.len);
    save->skipped = round->streams.skipped || success->skipped;
    save->total_bytes = success->bytes;
}

static bool stop(struct round *round, bool streams_stopped) {
    return streams_stopped && commit_remove_files(round);
}

static Pb__Outcome outcome(struct round *round, size_t call, struct outcome_parts *parts) {
    parts->phases = statistics_phases(round, call);
    pb__save_result__init(&parts->save);
    parts->save.phases = &parts->phases;
    parts->save.skipped = round->save->skipped;
    parts->save.warnings = to_binary(buffer_span(&round->job->member.warnings));
    if (round->calls.at[call]->rank == 0)
        parts->save.differing = to_binary(buffer_span(&round->save->differing));
    return OUTCOME(SAVE, save, &parts->save);
}

static void release(struct round *round) {
    struct save *save = round->save;
    node_plan_unref(save->plan);
    commit_progress_free(&save->commit);
    export_free(save->export);
    buffer_free(&save->differing);
    free(save);
    round->save = NULL;
}

const struct round_ops save_ops = {.name = "save",
                                   .kind = KIND_SAVE,
                                   .open = open_save,
                                   .join = join,
                                   .start = start,
                                   .advance = advance,
                                   .is_ready = is_ready,
                                   .is_finished = is_finished,
                                   .report_ready = report_ready,
                                   .all_ready = all_ready,
                                   .report_finished = report_finished,
                                   .receive = receive,
                                   .stop = stop,
                                   .outcome = outcome,
                                   .release = release};
