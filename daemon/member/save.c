/* A node's part in a save. */
#include "common/base/machine.h"
#include "common/tensor/layout_wire.h"
#include "daemon/member/account.h"
#include "daemon/member/frozen_files.h"
#include "daemon/member/node_plan.h"
#include "daemon/member/preparation.h"
#include "daemon/member/rooted.h"
#include "daemon/member/streams.h"
#include "daemon/snapshot/memory_store.h"

static int report_layout(struct part *part, Pb__Report *report, struct buffer *scratch,
                         struct error *err) {
    struct job *job = part->job;
    size_t count = part->calls.count;
    struct rank_layout *ranks = new_array(count, sizeof *ranks);
    if (!ranks)
        return error_memory(err);
    for (size_t i = 0; i < count; i++)
        ranks[i] = (struct rank_layout){part->calls.at[i]->rank, part->calls.at[i]->layout};
    struct node_layout *layout = NULL;
    int r = node_layout_matches(job->layout, ranks, count)
                ? 0
                : node_layout_build(ranks, count, &layout, err);
    free(ranks);
    if (!layout)
        return r;
    layout_pack(&layout->merged, scratch);
    if (scratch->failed) {
        node_layout_free(layout);
        return error_memory(err);
    }
    node_layout_free(job->layout);
    job->layout = layout;
    report->layout = to_binary(buffer_span(scratch));
    return 0;
}

/* For each leaf its first digest, and one other if there is one. */
static bool merge_digests(const struct part *part, vec_u64 *merged) {
    const struct node_layout *layout = part->job->layout;
    struct first {
        uint32_t digest, count;
    } *firsts = new_array(layout->merged.leaves.count, sizeof *firsts);
    bool ok = firsts;
    for (size_t i = 0, begin = 0; ok && i < layout->rank_count; i++) {
        const Pb__SaveCall *call = part->calls.at[i]->message->call->save;
        size_t count = layout->ranks[i]->layout.shards.count;
        for (size_t d = 0; ok && d < call->n_digests && call->digests[d] >> 32 < count; d++) {
            uint32_t leaf = layout->merged.shards.at[begin + (call->digests[d] >> 32)].leaf;
            uint32_t digest = (uint32_t)call->digests[d];
            if (firsts[leaf].count == 0 ||
                (firsts[leaf].count == 1 && firsts[leaf].digest != digest)) {
                firsts[leaf] = (struct first){digest, firsts[leaf].count + 1};
                ok = vec_push(merged, (uint64_t)leaf << 32 | digest);
            }
        }
        begin += count;
    }
    free(firsts);
    return ok;
}

static int join(struct part *part, Pb__Report *report, struct buffer *scratch, struct error *err) {
    int r = report_layout(part, report, scratch, err);
    if (r == 0 && !merge_digests(part, &part->digests))
        r = error_memory(err);
    report->digests = part->digests.at;
    report->n_digests = part->digests.count;
    return r;
}

static int prepare(struct part *part, struct error *err) {
    if (!part->job->plan)
        return error_set(err, -EBADMSG, "the coordinator sent no plan");
    part->plan = node_plan_ref(part->job->plan);
    if (!streams_allocate(part, part->calls.count))
        return error_memory(err);
    for (size_t i = 0; i < part->calls.count; i++) {
        struct call *call = part->calls.at[i];
        struct stream *stream = &part->streams[i];
        const struct rank_files *files = &part->plan->ranks[i].files;
        if (!stream_files_init_write(&stream->files, part->turn.store, files, part->id, call->rank))
            return error_memory(err);
        stream->files.in_memory = rooted_in_memory(part);
        *stream->lease = (struct lease){.rank = call->rank, .wanted = files->stream_size};
        call->stream = files->stream_size ? stream : NULL;
        call->pieces = pieces_span(&files->pieces);
    }
    return 0;
}

static uint64_t staged_bytes(const struct part *part) {
    uint64_t size = 0;
    for (size_t i = 0; i < part->stream_count; i++)
        size += part->streams[i].files.stream_size;
    return size;
}

static bool takes_snapshots(const struct part *part) {
    return rooted_claims(part) && part->job->vault && part->job->vault->root.options.memory;
}

/* The newest snapshot stays whole until the next one is. */
static int check_budget(const struct part *part, struct error *err) {
    uint64_t needed = 2 * staged_bytes(part), limit = part->job->daemon->staging_pool.budget;
    if (!rooted_in_memory(part) || !takes_snapshots(part) || needed <= limit)
        return 0;
    return error_set(err, -ENOMEM,
                     "snapshots need %s of memory on this node, for two of them, and dcpd may use "
                     "%s; raise --memory (DCPD_MEMORY), or take no snapshots",
                     show_size(round_up(needed, MIB)).text, show_size(limit).text);
}

static void note_waiting(struct part *part) {
    const struct part *earlier;
    TAILQ_FOREACH(earlier, &part->job->parts, link)
        if (earlier->sequence < part->sequence && earlier->kind == &part_save &&
            !earlier->finished && !earlier->ended && !rooted_in_memory(earlier))
            break;
    if (!earlier)
        return;
    part->job->waits++;
    part->job->daemon->tally.fallbacks[FALLBACK_WAITED]++;
    job_warn(
        part->job, WARNED_OF_WAITING,
        "training waits for storage on node %s: earlier saves are still being written, and "
        "fill --memory; save less often, or to faster storage (`dcpctl status` counts the waits)",
        part->job->daemon->node);
}

static void note_short_memory(struct part *part) {
    const struct daemon *daemon = part->job->daemon;
    uint64_t limit = daemon->staging_pool.limit;
    if (limit < MIN(staged_bytes(part), daemon->staging_pool.budget))
        job_warn(part->job, WARNED_OF_MEMORY,
                 "training waits for storage on node %s: its share of a save is %s, and only %s of "
                 "memory can be spared; give the job more memory",
                 daemon->node, show_size(staged_bytes(part)).text, show_size(limit).text);
}

/* Replicas that were asked for fail by the budget alone, since what is free comes and goes. */
static uint64_t memory_for_snapshots(const struct part *part) {
    const struct staging_pool *staging_pool = &part->job->daemon->staging_pool;
    const struct vault *vault = part->job->vault;
    return vault && vault->root.options.replicas < 0 ? staging_pool->limit : staging_pool->budget;
}

static void start(struct part *part, const Pb__Order *order) {
    (void)order;
    struct error err;
    if (prepare(part, &err) < 0 || check_budget(part, &err) < 0) {
        part_fail(part, &err);
        return;
    }
    if (rooted_claims(part))
        memory_stores_withdraw(part->job->vault);
    part->skipped = part->root && part->root->action == PB__ROOT_CALL__ACTION__DRY_RUN;
    part->holds = takes_snapshots(part) && !part->skipped;
    if (part->skipped)
        staging_pool_measure(&part->job->daemon->staging_pool, part->job);
    else
        streams_start(part, BLOCK_SIZE_DEFAULT);
    if (!rooted_in_memory(part))
        note_short_memory(part);
    if (part->memory.waiting && !rooted_in_memory(part))
        note_waiting(part);
}

static bool report_values(struct part *part) {
    struct blobs values = {0};
    bool ok = true;
    for (size_t i = 0; i < part->calls.count; i++) {
        const vec_u32 *chosen = &part->plan->ranks[i].values;
        for (size_t v = 0; ok && v < chosen->count; v++)
            ok = blobs_add(&values, blobs_get(&part->calls.at[i]->values, chosen->at[v]));
    }
    Pb__Blobs message = blobs_to_message(&values);
    Pb__Report report = PB__REPORT__INIT;
    report.kind = PB__REPORT__KIND__READY;
    report.values = &message;
    report.size = staged_bytes(part);
    report.memory_limit = memory_for_snapshots(part);
    report.held = part->holds;
    if (ok)
        part_report(part, &report);
    blobs_free(&values);
    return ok;
}

static bool report_files(struct part *part) {
    vec_u32 ranks = {0}, slots = {0}, checksums = {0};
    vec_u64 sizes = {0}, data_offsets = {0};
    bool ok = !part->holds || rooted_shelve(part);
    for (size_t i = 0; ok && i < part->stream_count; i++) {
        const struct stream_files *files = &part->streams[i].files;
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
    Pb__Report report = PB__REPORT__INIT;
    report.kind = PB__REPORT__KIND__FINISHED;
    report.files = &files;
    if (ok)
        part_report(part, &report);
    vec_free(&ranks);
    vec_free(&slots);
    vec_free(&checksums);
    vec_free(&sizes);
    vec_free(&data_offsets);
    return ok;
}

static bool rehearses_to_prepare(const struct part *part) {
    return part->root && part->root->action == PB__ROOT_CALL__ACTION__DRY_RUN &&
           part->root->prepare;
}

/* The newest snapshot stays whole while the next one is copied. */
static unsigned staging_pool_to_prepare(const struct part *part) {
    if (!part->holds && !rehearses_to_prepare(part))
        return 0;
    return takes_snapshots(part) ? 2 : 1;
}

static void report(struct part *part) {
    if (rehearses_to_prepare(part))
        preparation_try_transports(part);
    if (!rooted_in_memory(part))
        publication_advance(part);
    if (part->failed)
        return;
    bool ok = true;
    if (!part->ready && !part->memory.waiting && streams_copied(part)) {
        preparation_start(part, staging_pool_to_prepare(part));
        ok = part->ready = report_values(part);
    }
    if (part->ready && !part->times.written && streams_done(part)) {
        part->times.written = now_us();
        frozen_files_remember(part);
    }
    if (part->times.written && !part->finished && part->turn.held)
        ok = part->finished = report_files(part);
    if (!ok)
        part_fail_for_memory(part);
}

static void hear(struct part *part, const Pb__Order *order) {
    if (order->differing.len)
        buffer_add(&part->names, order->differing.data, order->differing.len);
    buffer_add(&part->job->warnings, order->warnings.data, order->warnings.len);
    part->skipped |= (bool)order->skipped;
    part->total_bytes = order->bytes;
}

static void outcome(const struct part *part, size_t call, Pb__Outcome *outcome,
                    struct outcome_parts *scratch) {
    scratch->phases = account_phases(part, call);
    pb__save_result__init(outcome->save = &scratch->save);
    outcome->result_case = PB__OUTCOME__RESULT_SAVE;
    outcome->save->phases = &scratch->phases;
    outcome->save->skipped = part->skipped;
    if (part->calls.at[call]->rank == 0)
        outcome->save->differing = to_binary(buffer_span(&part->names));
}

static void release(struct part *part) {
    node_plan_unref(part->plan);
    vec_free(&part->digests);
    publication_free(&part->publication);
}

const struct part_kind part_save = {"save", join, start, report, hear, outcome, release};
