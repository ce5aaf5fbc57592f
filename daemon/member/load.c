/* A node's part in a load. */
#include "daemon/member/frozen_files.h"
#include "daemon/member/lending.h"
#include "daemon/member/relaying.h"
#include "daemon/member/streams.h"

/* Room for the reads in flight and for each rank to lag a little. A larger ring would only add
 * pages to touch. Both are whole chunks. */
#define RING_BYTES_PER_THREAD (8 * MIB)
#define RING_BYTES_PER_RANK (8 * MIB)

struct load {
    struct work work;
    struct part *part;
    struct checkpoint_index *checkpoint_index;
    struct load_plan plan;
    struct relaying relaying;
    struct lending lending;
    int result;
    struct error error;
    size_t rank_count;
    struct rank_load ranks[];
};

static int join(struct part *part, Pb__Report *report, struct buffer *scratch, struct error *err) {
    (void)scratch;
    (void)err;
    report->is_load = true;
    report->checkpoint_id = part->calls.at[0]->message->call->folder->snapshot;
    return 0;
}

static int check_identity(const struct part *part, const struct checkpoint_index *checkpoint_index,
                          struct error *err) {
    bool same = checkpoint_id_equal(checkpoint_index->id, part->id);
    for (size_t i = 0; i < part->calls.count; i++) {
        struct span expected = from_binary(part->calls.at[i]->message->call->load->checkpoint_id);
        same &= !expected.size || span_equal(expected, checkpoint_id_span(&checkpoint_index->id));
    }
    if (same)
        return 0;
    return error_set(err, -ESTALE,
                     "%s was saved over as the load began, or is not the same folder on every "
                     "node; load again",
                     part->turn.store->path);
}

/* Over TCP a whole staging buffer would travel. */
static int offer_loans(struct load *load, struct error *err) {
    const struct part *part = load->part;
    int r = lending_locate(&load->lending, part->turn.store, load->checkpoint_index, err);
    for (size_t i = 0; r == 0 && i < load->rank_count; i++)
        if (!part->calls.at[i]->message->call->folder->confined)
            load->ranks[i].locations = load->lending.locations;
    return r;
}

static void plan(struct work *work) {
    struct load *load = CONTAINER_OF(work, struct load, work);
    const struct part *part = load->part;
    struct error *err = &load->error;
    int r = turn_checkpoint_index(&part->turn, &load->checkpoint_index, err);
    if (r == 0)
        r = check_identity(part, load->checkpoint_index, err);
    if (r == 0 && turn_is_for_snapshot(&part->turn))
        r = offer_loans(load, err);
    if (r == 0 && (r = load_plan_build(&load->plan, load->checkpoint_index, part->turn.store,
                                       load->ranks, load->rank_count, err)) < 0)
        error_prefix(err, "%s", part->turn.store->path);
    if (r == 0)
        r = lending_check(&load->lending, part->turn.store, load->checkpoint_index, &load->plan,
                          MIN(part->job->daemon->cpus, part->job->daemon->io_threads), err);
    load->result = r;
}

static bool checks_its_blocks(const struct call *call) {
    const Pb__Call *message = call->message->call;
    return call->trainer && !message->n_transport_bytes && !message->gpu && !call->part->may_relay;
}

/* The stream with this number: a rank's own, or the only one. */
static bool prepare_stream(struct part *part, size_t number) {
    const struct load *load = part->load;
    struct stream *stream = &part->streams[number];
    if (!stream_files_init_read(&stream->files, part->turn.store, load->checkpoint_index,
                                &load->plan))
        return false;
    if (load->plan.stream_for_each_rank) {
        stream->files.segments = &load->ranks[number].segments;
        stream->files.stream_size = load->ranks[number].stream_size;
    }
    uint64_t threads =
        pump_share(part->job->daemon->io_threads, part->turn.store, part->stream_count);
    uint64_t ranks = load->rank_count / part->stream_count;
    stream->lease->rank = NO_INDEX;
    stream->lease->wanted = MIN(stream->files.stream_size,
                                RING_BYTES_PER_THREAD * threads + RING_BYTES_PER_RANK * ranks);
    return true;
}

static int prepare(struct part *part, struct error *err) {
    const struct load *load = part->load;
    bool separate = load->plan.stream_for_each_rank;
    if (!streams_allocate(part, separate ? load->rank_count : 1))
        return error_memory(err);
    for (size_t i = 0; i < part->stream_count; i++)
        if (!prepare_stream(part, i))
            return error_memory(err);
    if (!turn_is_for_snapshot(&part->turn) && !separate)
        relaying_offer(&part->load->relaying, part, &load->plan);
    for (size_t i = 0; i < part->calls.count; i++) {
        struct call *call = part->calls.at[i];
        struct stream *stream = &part->streams[separate ? i : 0];
        call->pieces = pieces_span(&load->ranks[i].pieces);
        call->stream = call->pieces.size ? stream : NULL;
        call->borrowing = load->ranks[i].direct_copies.count;
        if (checks_its_blocks(call) &&
            !delegation_make(&call->delegation, &stream->files, load->ranks[i].wanted,
                             &load->ranks[i].pieces))
            return error_memory(err);
    }
    return 0;
}

static void planned(struct work *work) {
    struct load *load = CONTAINER_OF(work, struct load, work);
    struct part *part = load->part;
    part->working = false;
    if (load->result < 0 || (!part->failed && prepare(part, &load->error) < 0))
        part_fail(part, &load->error);
    if (!part->failed)
        streams_start(part, load->checkpoint_index->block_size);
    part_advance(part);
}

static struct load_options options_of(const struct part *part, const Pb__LoadCall *call) {
    struct load_options options = {.allow_missing = call->allow_missing,
                                   .world_size = call->allow_resize ? 0 : part->job->world_size};
    if (call->scaling) {
        options.as_stored = call->scaling->as_stored;
        options.scale_block = call->scaling->block_size;
        options.through = dtype_is_float(call->scaling->through) ? call->scaling->through : 0;
    }
    return options;
}

/* A relay needs the one stream. */
static bool feeds_several_gpus(const struct part *part) {
    size_t count = 0;
    for (size_t i = 0; i < part->calls.count; i++) {
        const Pb__Call *call = part->calls.at[i]->message->call;
        if (call->gpu && call->gpu->relay != PB__GPU_SHARDS__RELAY__OFF)
            return false;
        count += call->n_transport_bytes > 0;
    }
    return count > 1;
}

static void start(struct part *part, const Pb__Order *order) {
    (void)order;
    struct load *load = calloc(1, sizeof *load + part->calls.count * sizeof *load->ranks);
    if (!load) {
        part_fail_for_memory(part);
        return;
    }
    load->work = (struct work){.run = plan, .done = planned};
    load->part = part;
    frozen_files_forget(part->job);
    load->rank_count = part->calls.count;
    load->plan.stream_for_each_rank = feeds_several_gpus(part);
    for (size_t i = 0; i < load->rank_count; i++) {
        load->ranks[i].wanted = &part->calls.at[i]->layout->layout;
        load->ranks[i].options = options_of(part, part->calls.at[i]->message->call->load);
    }
    part->load = load;
    part->working = true;
    work_submit(part->job->daemon->workers, &load->work);
}

/* Once it is past opening, a pump has found every file, with the right size. */
static bool has_opened_all_files(const struct part *part) {
    for (size_t i = 0; i < part->stream_count; i++)
        if (part->streams[i].pump.phase <= PUMP_OPENING)
            return false;
    return true;
}

static void report(struct part *part) {
    Pb__Report report = PB__REPORT__INIT;
    if (!part->ready && has_opened_all_files(part) && !part->memory.waiting) {
        part->ready = true;
        report.kind = PB__REPORT__KIND__READY;
        report.used = to_binary(buffer_span(&part->load->plan.used));
        report.wanted = part->may_relay ? &part->load->relaying.wanted : NULL;
        part_report(part, &report);
        report = (Pb__Report)PB__REPORT__INIT;
    }
    for (size_t i = 0; part->all_ready && i < part->calls.count; i++)
        lending_advance(&part->load->lending, part->calls.at[i], &part->load->ranks[i]);
    if (part->all_ready && !part->finished && streams_done(part)) {
        part->finished = true;
        report.kind = PB__REPORT__KIND__FINISHED;
        part_report(part, &report);
    }
}

static void hear(struct part *part, const Pb__Order *order) {
    relaying_obey(&part->load->relaying, order);
    const struct layout *stored = &part->load->checkpoint_index->layout;
    for (uint32_t leaf = 0; order->used.len && leaf < stored->leaves.count; leaf++)
        if (!load_plan_uses(from_binary(order->used), leaf))
            path_list(layout_path(stored, leaf), &part->names);
}

static void outcome(const struct part *part, size_t call, Pb__Outcome *outcome,
                    struct outcome_parts *scratch) {
    const struct rank_load *rank = &part->load->ranks[call];
    scratch->values = blobs_to_message(&rank->values);
    pb__load_result__init(outcome->load = &scratch->load);
    outcome->result_case = PB__OUTCOME__RESULT_LOAD;
    outcome->load->values = &scratch->values;
    outcome->load->unused = to_binary(buffer_span(&part->names));
    outcome->load->missing = rank->missing.at;
    outcome->load->n_missing = rank->missing.count;
}

static void release(struct part *part) {
    struct load *load = part->load;
    if (!load)
        return;
    for (size_t i = 0; i < load->rank_count; i++)
        rank_load_free(&load->ranks[i]);
    lending_free(&load->lending);
    relaying_end(&load->relaying);
    load_plan_free(&load->plan);
    checkpoint_index_unref(load->checkpoint_index);
    free(load);
}

void load_interrupt(struct load *load) {
    relaying_interrupt(&load->relaying);
}

const struct part_kind part_load = {"load", join, start, report, hear, outcome, release};
