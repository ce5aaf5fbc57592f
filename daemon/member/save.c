/* A node's part in a save. */
#include "common/state/layout_wire.h"
#include "daemon/member/node_plan.h"
#include "daemon/member/streams.h"

static int join(struct part *part, Pb__Report *report, struct buffer *scratch, struct error *err) {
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
        if (!stream_files_init_write(&stream->files, part->turn.folder, files, part->id, call->rank,
                                     part->file_mode))
            return error_memory(err);
        *stream->lease = (struct lease){.rank = call->rank, .wanted = files->stream_size};
        call->stream = files->stream_size ? stream : NULL;
        call->pieces = pieces_span(&files->pieces);
    }
    return 0;
}

static void start(struct part *part) {
    struct error err;
    if (prepare(part, &err) < 0)
        part_fail(part, &err);
    else
        streams_start(part, BLOCK_SIZE_DEFAULT);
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
    if (ok)
        part_report(part, &report);
    blobs_free(&values);
    return ok;
}

static bool report_files(struct part *part) {
    vec_u32 ranks = {0}, slots = {0}, checksums = {0};
    vec_u64 sizes = {0}, data_offsets = {0};
    bool ok = true;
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

static void report(struct part *part) {
    bool ok = true;
    if (!part->ready && streams_copied(part))
        ok = part->ready = report_values(part);
    if (part->ready && !part->finished && part->turn.held && streams_done(part))
        ok = part->finished = report_files(part);
    if (!ok) {
        struct error err;
        (void)error_memory(&err);
        part_fail(part, &err);
    }
}

static void release(struct part *part) {
    node_plan_unref(part->plan);
}

const struct part_kind part_save = {"save", join, start, report, NULL, release};
