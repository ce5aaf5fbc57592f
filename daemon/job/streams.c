#include "daemon/job/streams.h"

#include <stdio.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "daemon/job/calls.h"
#include "daemon/job/frozen_files.h"
#include "daemon/job/statistics.h"
#include "daemon/runtime/warnings.h"

bool streams_allocate(struct round *round, size_t count) {
    struct stream *streams = new_array(count, sizeof *streams);
    struct allocation *allocations = new_array(count, sizeof *allocations);
    if (!streams || !allocations) {
        free(streams);
        free(allocations);
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        streams[i].allocation = &allocations[i];
        streams[i].pipeline.phase = PIPELINE_STOPPED;
    }
    round->streams.at = streams;
    round->streams.count = round->streams.memory.count = count;
    round->streams.memory.allocations = allocations;
    return true;
}

static void on_change(void *context, const struct error *err) {
    struct round *round = context;
    struct job *job = round->job;
    job->progress_ms = job->node->progress_ms = now_ms();
    folder_access_note_progress(&round->folder, job->progress_ms);
    if (job_cache(job))
        job_cache(job)->progress_ms = job->progress_ms;
    if (err)
        round_fail(round, err);
    round_note_progress(round);
}

/* The CUDA worker has refused the call's GPU shards. Nothing has been copied yet, so the rank can
 * still copy them itself. Returns false if the round must fail instead. */
static bool fall_back(struct call *call, const struct error *cause) {
    if (round_has_failed(call->round) || !(call->gpu_refusal = malloc(sizeof *cause)))
        return false;
    *call->gpu_refusal = *cause;
    call->gpu.state = SESSION_UNUSED;
    if (transport_was_declined(cause->code))
        return true;
    call->round->job->node->metrics.fallbacks[FALLBACK_GPU_COPY]++;
    log_about(LOG_WARNING, round_subject(call->round, call->rank),
              "rank %u copies its GPU shards itself: %s", call->rank, cause->message);
    return true;
}

static void on_session(struct copy_session *session, const struct error *cause) {
    struct call *call = session->context;
    struct error err = {0};
    if (cause && session == &call->gpu && !session->answered && fall_back(call, cause)) {
        on_change(call->round, NULL);
        return;
    }
    if (cause)
        err = *cause;
    /* Nothing is promised about the GPU memory of a process that has died. */
    else if (session == &call->gpu && session->state == SESSION_DONE && call->trainer &&
             channel_hung_up(call->trainer->process.channel))
        error_format(&err, -ECONNRESET, 0, "it exited during the copy of its GPU shards");
    if (err.code)
        round_fail_for_rank(call->round, call->rank, &err);
    on_change(call->round, NULL);
}

void streams_open_files(struct round *round) {
    if (!frozen_files_offer(round))
        round_fail_for_memory(round);
    for (size_t i = 0; i < round->streams.count; i++)
        pipeline_start(&round->streams.at[i].pipeline);
}

static void start_pipelines(struct round *round) {
    struct node *node = round->job->node;
    size_t busy = 0;
    for (size_t i = 0; i < round->streams.count; i++)
        busy += round->streams.at[i].files.stream_size > 0;
    for (size_t i = 0; i < round->streams.count; i++) {
        struct stream *stream = &round->streams.at[i];
        stream->pipeline = (struct pipeline){
            .workers = node->workers,
            .files = &stream->files,
            .depth = pipeline_depth(node->io_threads, round->folder.store, busy),
            .bytes_moved = stream->files.in_memory || folder_access_is_for_snapshot(&round->folder)
                               ? NULL
                           : stream->files.writing ? &node->metrics.bytes_written
                                                   : &node->metrics.bytes_read,
            .changed = on_change,
            .context = round,
        };
    }
    if (round->core.kind != KIND_SAVE || member_round_in_memory(&round->core))
        streams_open_files(round);
}

/* A chunk map needs a copy by the rank alone, and a buffer that is read once and by the chunk. That
 * rules out a snapshot, a lazy save's check, the sharing of frozen files, and uploads in parts. */
static bool can_use_chunk_map(const struct call *call) {
    const struct round *round = call->round;
    const struct stream_files *files = &call->stream->files;
    bool rank_copies = call->trainer && call->trainer->pid != getpid() &&
                       call_has_only_host_shards(call) && !call_is_lazy(call);
    return rank_copies && files->writing && !files->in_memory && !round->streams.kept &&
           !(round->core.root && stream_files_has_frozen(files)) && !files->store->ops->part_size;
}

/* If a map cannot be allocated, its stream is copied in order, which is only slower. */
static void add_chunk_maps(const struct round *round) {
    for (size_t i = 0; i < round->calls.count; i++) {
        const struct call *call = round->calls.at[i];
        if (!call->stream || !can_use_chunk_map(call))
            continue;
        struct allocation *allocation = call->stream->allocation;
        uint64_t size = call->stream->files.stream_size;
        if (chunk_map_is_useful(size) && allocation->ring_size >= size &&
            staging_touched_bytes(allocation->staging) < size)
            chunk_map_init(&allocation->map, size, allocation->chunk_size);
    }
}

static void on_memory(struct staging_request *request, const struct error *err) {
    struct round *round = CONTAINER_OF(request, struct round, streams.memory);
    round->streams.skipped = request->whole && err && err->code == -ENOSPC;
    for (size_t i = 0; i < request->count; i++)
        round->streams.kept &=
            !err && request->allocations[i].ring_size == request->allocations[i].wanted;
    if (request->whole && !err)
        start_pipelines(round);
    if (!err)
        add_chunk_maps(round);
    on_change(round, round->streams.skipped ? NULL : err);
}

void streams_start(struct round *round, uint64_t block_size) {
    /* A snapshot that finds no room is skipped, and then has no pipelines to stop. */
    round->streams.memory.whole = member_round_in_memory(&round->core);
    if (!round->streams.memory.whole)
        start_pipelines(round);
    round->streams.memory.owner = &round->job->member;
    round->streams.memory.unit = block_size;
    round->streams.memory.lasting = round->streams.kept;
    round->streams.memory.brief = round->core.kind == KIND_LOAD;
    round->streams.memory.answer = on_memory;
    staging_pool_request(round->job->jobs->staging_pool, &round->streams.memory);
}

static int note_pinning(struct copy_session *session, const Pb__Progress *progress,
                        struct error *err) {
    (void)err;
    struct job *job = ((struct call *)session->context)->round->job;
    if (progress->pin_failure.len)
        warn_once(
            &job->member, WARNING_OF_PINNING,
            "copies of GPU shards are slower on node %s, since its memory could not be pinned: "
            "%s; check the driver's log (dmesg)",
            job->node->name, show_text(from_binary(progress->pin_failure)).text);
    return 0;
}

/* Takes the checksums that a saving rank has computed, but only for newly copied blocks. A worker
 * thread may already be writing the earlier ones. */
static int take_checksums(struct copy_session *session, const Pb__Progress *progress,
                          struct error *err) {
    const struct stream_files *files = &((struct call *)session->context)->stream->files;
    for (size_t i = 0; i < progress->n_checksums; i++) {
        uint64_t block = progress->checksums[i] >> 32, begin = block * BLOCK_SIZE_DEFAULT;
        if (begin >= session->done && begin + BLOCK_SIZE_DEFAULT <= progress->done) {
            files->checksums[block] = (uint32_t)progress->checksums[i];
            files->given[block] = true;
        }
    }
    return note_pinning(session, progress, err);
}

/* Compares the checksums that a loading rank has computed. A mismatch is the checkpoint's fault, so
 * the error does not name the rank. */
static int compare_checksums(struct copy_session *session, const Pb__Progress *progress,
                             struct error *err) {
    struct call *call = session->context;
    int r =
        rank_checks_compare(call->checks, &call->round->streams.at->files.reader, progress, err);
    if (r == -EBADMSG)
        round_fail(call->round, err);
    return r;
}

void streams_open_host(struct call *call, const struct allocation *allocation,
                       Pb__Transfer *transfer, struct rank_checks *checks) {
    transfer->node_ranks = (uint32_t)call->round->calls.count;
    transfer->blocks_to_check = checks->blocks.at;
    transfer->n_blocks_to_check = checks->blocks.count;
    call->checks = checks;
    call->host = (struct copy_session){.changed = on_session, .context = call};
    if (transfer->to_staging || transfer->n_blocks_to_check) {
        transfer->block_size = (uint32_t)call->round->streams.memory.unit;
        call->host.inspect = transfer->to_staging ? take_checksums : compare_checksums;
    }
    /* For a trainer on TCP, a thread of this process does the copying. */
    if (call->trainer->pid != getpid())
        staging_note_mapper(allocation->staging, call->trainer->pid);
    copy_process_open(&call->trainer->process, &call->host, call->message->request, allocation,
                      transfer);
}

bool streams_offer_to_gpu_worker(struct call *call, const struct allocation *allocation,
                                 Pb__Transfer transfer) {
    struct gpu_process *gpu = call->round->job->jobs->gpu;
    transfer.gpu = call->body->gpu;
    if (!transfer.gpu || call->gpu_choice == GPU_DECIDED)
        return true;
    if (call->gpu_choice == GPU_UNASKED) {
        struct error err;
        call->gpu_choice = GPU_ASKED;
        call->gpu =
            (struct copy_session){.changed = on_session, .context = call, .inspect = note_pinning};
        int r =
            transfer.gpu->needs_existing_context && !gpu_process_pid(gpu)
                ? decline_without_context(&err)
                : gpu_process_open(gpu, &call->gpu, allocation, &transfer, call->gpu_socket, &err);
        if (r < 0 && !fall_back(call, &err))
            round_fail(call->round, &err);
    }
    if (!call->trainer || (!call->gpu.answered && !call->gpu_refusal))
        return false;
    Pb__Failure refusal =
        call->gpu_refusal ? error_to_message(call->gpu_refusal) : (Pb__Failure){0};
    Pb__GpuDecision decision = PB__GPU_DECISION__INIT;
    decision.refusal = call->gpu_refusal ? &refusal : NULL;
    call_send(call, FROM_DAEMON(call->message->request, GPU_DECISION, gpu_decision, &decision));
    call->gpu_choice = GPU_DECIDED;
    return true;
}

Pb__Transfer streams_transfer_of(const struct call *call) {
    Pb__Transfer transfer = PB__TRANSFER__INIT;
    transfer.to_staging = call->round->core.kind == KIND_SAVE;
    /* Without a stream, the CUDA worker still needs a size other than 0 to report its end. */
    transfer.stream_size = call->stream ? call->stream->files.stream_size : 1;
    transfer.pieces = to_binary(call->pieces);
    return transfer;
}

/* A lazy save's rank checks the staging buffer as it goes, so it must stay behind the worker. */
static uint64_t host_limit(const struct call *call, uint64_t limit) {
    return call_is_lazy(call) && call->gpu.state != SESSION_UNUSED ? MIN(limit, call->gpu.done)
                                                                   : limit;
}

static void start_copy(struct call *call, uint64_t limit) {
    Pb__Transfer transfer = streams_transfer_of(call);
    transfer.limit = limit;
    if (!streams_offer_to_gpu_worker(call, call->stream->allocation, transfer))
        return;
    transfer.limit = host_limit(call, limit);
    call->copy_started = true;
    streams_open_host(call, call->stream->allocation, &transfer, &call->stream_checks);
}

static uint64_t copied_by(const struct call *call) {
    if (!call->copy_started)
        return 0;
    return call->gpu.state == SESSION_UNUSED ? call->host.done
                                             : MIN(call->host.done, call->gpu.done);
}

static bool has_moved_its_bytes(const struct call *call) {
    return !call->copying_directly && call->gpu.state != SESSION_OPEN &&
           (!call->stream || copied_by(call) == call->stream->files.stream_size);
}

bool call_is_copied(const struct call *call) {
    if (call->round->streams.skipped)
        return call->gpu.state != SESSION_OPEN;
    return has_moved_its_bytes(call) && (call->lazy_phase == LAZY_CONFIRMED || !call_is_lazy(call));
}

/* The rank's optimizer need not wait for the other ranks' copies. */
static void send_copied(struct call *call) {
    if (!call_is_lazy(call) || call->lazy_phase != LAZY_COPYING || !call->trainer ||
        !has_moved_its_bytes(call))
        return;
    Pb__Copied copied = PB__COPIED__INIT;
    call_send(call, FROM_DAEMON(call->message->request, COPIED, copied, &copied));
    call->lazy_phase = LAZY_CHECKING;
}

static void release(struct stream *stream, bool tainted) {
    struct staging_buffer *staging = stream->allocation->staging;
    stream->allocation->staging = NULL;
    if (staging)
        staging_release(staging, tainted);
}

/* Has the rank populate the rest of the buffer, so that the next save takes no page faults. */
static void populate_rest(const struct round *round, const struct stream *stream) {
    Pb__StagingBuffer message = PB__STAGING_BUFFER__INIT;
    message.preparation = PB__STAGING_BUFFER__PREPARATION__POPULATE;
    for (size_t i = 0; i < round->calls.count; i++)
        if (round->calls.at[i]->stream == stream && round->calls.at[i]->trainer)
            copy_process_send_staging(&round->calls.at[i]->trainer->process,
                                      stream->allocation->staging, message);
}

/* A rank with a single core stalls whenever checksums and writes take that core. On such a node
 * they therefore wait until the copy is over, unless they make room for it. */
static bool yields_to_copy(const struct round *round, const struct stream *stream) {
    return stream->files.writing && round->job->node->cpus < 2 * round->calls.count &&
           stream->allocation->ring_size >= stream->files.stream_size &&
           !stream->allocation->map.positions && !round->calls.at[0]->body->gpu &&
           !streams_copied(round);
}

/* Tells the stream's pipeline how far the ranks have copied, and the ranks how far the pipeline
 * lets them copy. */
static void advance(struct round *round, struct stream *stream) {
    /* A load changes no tensor until every node has checked what it can. */
    bool may_copy = stream->files.writing || round->core.state.all_ready;
    uint64_t copied = stream->files.stream_size;
    for (size_t i = 0; i < round->calls.count; i++)
        if (round->calls.at[i]->stream == stream)
            copied = MIN(copied, copied_by(round->calls.at[i]));
    pipeline_feed(&stream->pipeline, stream->allocation,
                  yields_to_copy(round, stream) ? 0 : copied);

    struct chunk_map *map = &stream->allocation->map;
    uint64_t limit = map->positions
                         ? chunk_map_advance(map, copied, pipeline_moved(&stream->pipeline))
                         : pipeline_limit(&stream->pipeline, stream->allocation);
    for (size_t i = 0; may_copy && !round_has_failed(round) && i < round->calls.count; i++) {
        struct call *call = round->calls.at[i];
        if (call->stream != stream || call->copying_directly)
            continue;
        if (!call->copy_started)
            start_copy(call, limit);
        copy_session_allow(&call->host, host_limit(call, limit));
        copy_session_allow(&call->gpu, limit);
    }
    if (copied < stream->files.stream_size || !pipeline_drained(&stream->pipeline) ||
        round->streams.kept)
        return;
    if (map->positions)
        populate_rest(round, stream);
    release(stream, false);
}

void streams_advance(struct round *round) {
    for (size_t i = 0; i < round->streams.count; i++)
        if (round->streams.at[i].allocation->staging &&
            (!round->streams.may_relay || round->core.state.all_ready))
            advance(round, &round->streams.at[i]);
    for (size_t i = 0; !round_has_failed(round) && i < round->calls.count; i++)
        send_copied(round->calls.at[i]);
}

bool streams_stop(struct round *round) {
    bool quiet = true, tainted = false;
    staging_pool_cancel(round->job->jobs->staging_pool, &round->streams.memory);
    for (size_t i = 0; i < round->calls.count; i++) {
        struct call *call = round->calls.at[i];
        copy_session_abandon(&call->host);
        tainted |= call->host.state == SESSION_FAILED;
        if (call->gpu.state == SESSION_OPEN) {
            gpu_process_cancel(round->job->jobs->gpu, &call->gpu);
            quiet = false;
        }
    }
    for (size_t i = 0; i < round->streams.count; i++) {
        pipeline_cancel(&round->streams.at[i].pipeline);
        quiet &= round->streams.at[i].pipeline.phase == PIPELINE_STOPPED;
    }
    for (size_t i = 0; quiet && i < round->streams.count; i++)
        release(&round->streams.at[i], tainted);
    return quiet;
}

bool streams_copied(const struct round *round) {
    for (size_t i = 0; i < round->calls.count; i++)
        if (!call_is_copied(round->calls.at[i]))
            return false;
    return true;
}

bool streams_done(const struct round *round) {
    for (size_t i = 0; !round->streams.skipped && i < round->streams.count; i++)
        if (round->streams.at[i].pipeline.phase != PIPELINE_DONE)
            return false;
    return streams_copied(round);
}

static void send_progress(const struct round *round) {
    const struct call *first = round->calls.at[0];
    Pb__RequestProgress progress = PB__REQUEST_PROGRESS__INIT;
    for (size_t i = 0; i < round->calls.count; i++) {
        const struct call *call = round->calls.at[i];
        progress.done += call->stream ? copied_by(call) : 0;
        progress.total += call->stream ? call->stream->files.stream_size : 0;
    }
    /* The ranks that share a stream each go through all of it. */
    if (round->streams.count == 1 && progress.total) {
        progress.done /= progress.total / round->streams.at->files.stream_size;
        progress.total = round->streams.at->files.stream_size;
    }
    if (first->rank == 0)
        call_send(first, FROM_DAEMON(first->message->request, REQUEST_PROGRESS, request_progress,
                                     &progress));
}

void streams_tell_progress(const struct job *job) {
    const struct member_round *each;
    ROUNDS_FOREACH(each, job)
        if (each->kind == KIND_LOAD && each->state.phase <= MEMBER_FINISHED &&
            round_of(each)->streams.at)
            send_progress(round_of(each));
}

struct shown streams_slowest_copy(const struct round *round) {
    struct shown slowest = {""};
    for (size_t i = 0; i < round->calls.count; i++) {
        const struct call *call = round->calls.at[i];
        bool host = (call->host.state == SESSION_OPEN && call->host.done < call->host.limit) ||
                    call->lazy_phase == LAZY_CHECKING;
        if (host || (call->gpu.state == SESSION_OPEN &&
                     (!call->gpu.answered || !call->stream || call->gpu.done < call->gpu.limit))) {
            snprintf(slowest.text, sizeof slowest.text, "%srank %u to copy",
                     host ? "" : "the GPU of ", call->rank);
            break;
        }
    }
    return slowest;
}

void streams_free(struct round *round) {
    for (size_t i = 0; i < round->streams.count; i++) {
        stream_files_free(&round->streams.at[i].files);
        chunk_map_free(&round->streams.at[i].allocation->map);
    }
    free(round->streams.at);
    free(round->streams.memory.allocations);
    round->streams.at = NULL;
    round->streams.count = 0;
}
