/* A load on this node. */
#include "daemon/job/direct_load.h"
#include "daemon/job/frozen_files.h"
#include "daemon/job/load_relay.h"
#include "daemon/job/root_access.h"
#include "daemon/job/streams.h"

/* A load's staging buffer has room for the reads in flight, and for each rank to lag a little. A
 * larger one would only add pages to touch. Both sizes are whole chunks. */
#define RING_BYTES_PER_THREAD (8 * MIB)
#define RING_BYTES_PER_RANK (8 * MIB)

struct load {
    struct round *round;
    struct work planning;
    int result;
    struct error error;

    struct checkpoint_index *index;
    struct load_plan plan;
    struct rank_load *ranks; /* for each call; NULL until the round starts */
    struct load_relay relay;
    struct direct_load direct;
    struct buffer unused; /* the names of the stored leaves that no rank loads */
};

static bool open_load(struct round *round) {
    round->load = malloc(sizeof *round->load);
    if (round->load)
        *round->load = (struct load){.round = round};
    return round->load;
}

static void join(struct round *round) {
    Pb__Joined joined = PB__JOINED__INIT;
    joined.snapshot_id = round->calls.at[0]->body->folder->snapshot;
    root_access_join(round, joined);
}

/* ---- Planning, on a worker thread ---- */

static int check_identity(const struct round *round, const struct checkpoint_index *index,
                          struct error *err) {
    bool same = checkpoint_id_equal(index->id, round->core.id);
    for (size_t i = 0; i < round->calls.count; i++) {
        struct span expected = from_binary(round->calls.at[i]->body->load->checkpoint_id);
        same &= !expected.size || span_equal(expected, checkpoint_id_span(&index->id));
    }
    if (same)
        return 0;
    return error_set(err, -ESTALE,
                     "%s was saved over as the load began, or is not the same folder on every "
                     "node; load again",
                     round->folder.store->path);
}

/* A rank on TCP gets no direct copies, since whole snapshot buffers would have to travel to it. */
static int allow_direct_copies(struct load *load, struct error *err) {
    const struct round *round = load->round;
    int r = direct_load_locate(&load->direct, round->folder.store, load->index, err);
    for (size_t i = 0; r == 0 && i < round->calls.count; i++)
        if (!round->calls.at[i]->body->folder->confined)
            load->ranks[i].locations = load->direct.locations;
    return r;
}

static void plan(struct work *work) {
    struct load *load = CONTAINER_OF(work, struct load, planning);
    const struct round *round = load->round;
    struct error *err = &load->error;
    int r = folder_access_checkpoint_index(&round->folder, &load->index, err);
    if (r == 0)
        r = check_identity(round, load->index, err);
    if (r == 0 && folder_access_is_for_snapshot(&round->folder))
        r = allow_direct_copies(load, err);
    if (r == 0 && (r = load_plan_build(&load->plan, load->index, round->folder.store, load->ranks,
                                       round->calls.count, err)) < 0)
        error_prefix(err, "%s", round->folder.store->path);
    if (r == 0)
        r = direct_load_verify(&load->direct, round, load->index, &load->plan, load->ranks, err);
    load->result = r;
}

/* ---- Starting the streams ---- */

/* The stream with this number is a rank's own, or the only one. */
static bool make_stream(struct round *round, size_t number) {
    const struct load *load = round->load;
    struct stream *stream = &round->streams.at[number];
    if (!stream_files_init_read(&stream->files, round->folder.store, load->index, &load->plan))
        return false;
    if (load->plan.stream_for_each_rank) {
        stream->files.segments = &load->ranks[number].segments;
        stream->files.stream_size = load->ranks[number].stream_size;
    }
    uint64_t threads =
        pipeline_depth(round->job->node->io_threads, round->folder.store, round->streams.count);
    uint64_t ranks = round->calls.count / round->streams.count;
    stream->allocation->rank = NO_INDEX;
    stream->allocation->wanted = MIN(stream->files.stream_size,
                                     RING_BYTES_PER_THREAD * threads + RING_BYTES_PER_RANK * ranks);
    return true;
}

static bool connect_call(struct call *call, struct stream *stream, const struct rank_load *rank) {
    call->pieces = pieces_span(&rank->pieces);
    call->stream = call->pieces.size ? stream : NULL;
    call->copying_directly = rank->direct_copies.count;
    if (!call_has_only_host_shards(call) || call->round->streams.may_relay)
        return true;
    struct checked_blocks blocks = {call->round->load->index, stream->files.segments,
                                    stream->files.stream_size, &stream->files.given};
    return rank_checks_assign(&call->stream_checks, blocks, rank->wanted, &rank->pieces);
}

static bool make_streams(struct round *round) {
    struct load *load = round->load;
    bool separate = load->plan.stream_for_each_rank;
    bool ok = streams_allocate(round, separate ? round->calls.count : 1);
    for (size_t i = 0; ok && i < round->streams.count; i++)
        ok = make_stream(round, i);
    if (ok && !folder_access_is_for_snapshot(&round->folder) && !separate)
        load_relay_offer(&load->relay, round, &load->plan);
    for (size_t i = 0; ok && i < round->calls.count; i++)
        ok =
            connect_call(round->calls.at[i], &round->streams.at[separate ? i : 0], &load->ranks[i]);
    return ok;
}

static void planned(struct work *work) {
    struct load *load = CONTAINER_OF(work, struct load, planning);
    struct round *round = load->round;
    round->working = false;
    if (load->result < 0)
        round_fail(round, &load->error);
    if (!round_has_failed(round) && !make_streams(round))
        round_fail_for_memory(round);
    if (!round_has_failed(round))
        streams_start(round, load->index->block_size);
    round_wake(round);
}

static struct load_options options_of(const struct round *round, const Pb__LoadCall *call) {
    struct load_options options = {.allow_missing = call->allow_missing,
                                   .world_size =
                                       call->allow_resize ? 0 : round->job->member.job.world_size};
    if (call->scaling) {
        options.as_stored = call->scaling->as_stored;
        options.scale_block = call->scaling->block_size;
        options.through = dtype_is_float(call->scaling->through) ? call->scaling->through : 0;
    }
    return options;
}

/* Several GPUs are fed quickest by a stream each, but a relay needs a single stream. */
static bool wants_stream_for_each_rank(const struct round *round) {
    size_t gpus = 0;
    for (size_t i = 0; i < round->calls.count; i++) {
        const Pb__Call *call = round->calls.at[i]->body;
        if (call->gpu && call->gpu->relay != PB__GPU_SHARDS__RELAY__OFF)
            return false;
        gpus += call->n_transport_bytes > 0;
    }
    return gpus > 1;
}

static void start(struct round *round, const Pb__Plan *message) {
    (void)message;
    struct load *load = round->load;
    if (!(load->ranks = new_array(round->calls.count, sizeof *load->ranks))) {
        round_fail_for_memory(round);
        return;
    }
    frozen_files_forget(round->job);
    load->plan.stream_for_each_rank = wants_stream_for_each_rank(round);
    for (size_t i = 0; i < round->calls.count; i++) {
        load->ranks[i].wanted = &round->calls.at[i]->layout->layout;
        load->ranks[i].options = options_of(round, round->calls.at[i]->body->load);
    }
    round->working = true;
    load->planning = (struct work){.run = plan, .done = planned};
    work_submit(round->job->node->workers, &load->planning);
}

/* ---- Copying ---- */

static void advance(struct round *round) {
    for (size_t i = 0; round->core.state.all_ready && i < round->calls.count; i++)
        direct_load_advance(&round->load->direct, round, i, &round->load->ranks[i]);
}

/* A pipeline that is past opening has found every file, with the right size. */
static bool is_ready(const struct round *round) {
    for (size_t i = 0; i < round->streams.count; i++)
        if (round->streams.at[i].pipeline.phase <= PIPELINE_OPENING)
            return false;
    return !round->streams.memory.waiting;
}

static bool is_finished(const struct round *round) {
    return round->core.state.all_ready && streams_done(round);
}

static bool report_ready(struct round *round) {
    Pb__Ready ready = PB__READY__INIT;
    ready.used = to_binary(buffer_span(&round->load->plan.used));
    ready.wanted = round->streams.may_relay ? &round->load->relay.wanted : NULL;
    round_send(round, REPORT(round->core.sequence, READY, ready, &ready));
    return true;
}

static void all_ready(struct round *round, const Pb__AllReady *message) {
    struct load *load = round->load;
    if (message->relay && round->streams.may_relay)
        load_relay_begin(&load->relay, message->relay);
    const struct layout *stored = &load->index->layout;
    for (uint32_t leaf = 0; message->used.len && leaf < stored->leaves.count; leaf++)
        if (!load_plan_uses(from_binary(message->used), leaf))
            path_list(layout_path(stored, leaf), &load->unused);
}

static void receive(struct round *round, const Pb__Order *order) {
    if (order->body_case == PB__ORDER__BODY_RELAY_ID)
        load_relay_receive_id(&round->load->relay, from_binary(order->relay_id->id));
}

/* ---- Ending ---- */

static bool stop(struct round *round, bool streams_stopped) {
    (void)streams_stopped;
    load_relay_interrupt(&round->load->relay);
    return true;
}

static Pb__Outcome outcome(struct round *round, size_t call, struct outcome_parts *parts) {
    const struct rank_load *rank = &round->load->ranks[call];
    parts->values = blobs_to_message(&rank->values);
    pb__load_result__init(&parts->load);
    parts->load.values = &parts->values;
    parts->load.unused = to_binary(buffer_span(&round->load->unused));
    parts->load.missing = rank->missing.at;
    parts->load.n_missing = rank->missing.count;
    return OUTCOME(LOAD, load, &parts->load);
}

static void release(struct round *round) {
    struct load *load = round->load;
    for (size_t i = 0; load->ranks && i < round->calls.count; i++)
        rank_load_free(&load->ranks[i]);
    free(load->ranks);
    direct_load_free(&load->direct);
    load_relay_end(&load->relay);
    load_plan_free(&load->plan);
    checkpoint_index_unref(load->index);
    buffer_free(&load->unused);
    free(load);
    round->load = NULL;
}

const struct round_ops load_ops = {.name = "load",
                                   .kind = KIND_LOAD,
                                   .open = open_load,
                                   .join = join,
                                   .start = start,
                                   .advance = advance,
                                   .is_ready = is_ready,
                                   .is_finished = is_finished,
                                   .report_ready = report_ready,
                                   .all_ready = all_ready,
                                   .report_finished = round_report_no_files,
                                   .receive = receive,
                                   .stop = stop,
                                   .outcome = outcome,
                                   .release = release};
