#include "daemon/member/streams.h"

#include <stdio.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "daemon/gpu/link.h"
#include "daemon/member/account.h"
#include "daemon/member/frozen_files.h"
#include "daemon/member/rooted.h"

bool streams_allocate(struct part *part, size_t count) {
    struct stream *streams = new_array(count, sizeof *streams);
    struct lease *leases = new_array(count, sizeof *leases);
    if (!streams || !leases) {
        free(streams);
        free(leases);
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        streams[i].lease = &leases[i];
        streams[i].pump.phase = PUMP_STOPPED;
    }
    part->streams = streams;
    part->stream_count = part->memory.count = count;
    part->memory.leases = leases;
    return true;
}

static void on_change(void *context, const struct error *err) {
    struct part *part = context;
    part->progress_ms = part->job->progress_ms = part->job->daemon->progress_ms = now_ms();
    turn_note_progress(&part->turn, part->progress_ms);
    if (part->job->vault)
        part->job->vault->progress_ms = part->progress_ms;
    if (err)
        part_fail(part, err);
    part_advance(part);
}

/* Nothing has been copied yet, so the rank can still do it all by itself. */
static bool fall_back(struct call *call, const struct error *cause) {
    if (call->part->failed || !(call->gpu_refusal = malloc(sizeof *cause)))
        return false;
    *call->gpu_refusal = *cause;
    call->gpu.state = PORT_UNUSED;
    if (transport_was_declined(cause->code))
        return true;
    call->part->job->daemon->tally.fallbacks[FALLBACK_GPU_COPY]++;
    log_about(LOG_WARNING, account_subject(call->part, call->rank),
              "rank %u copies its GPU shards itself: %s", call->rank, cause->message);
    return true;
}

static void on_port(struct port *port, const struct error *cause) {
    struct call *call = port->context;
    struct error err = {0};
    if (cause && port == &call->gpu && !port->answered && fall_back(call, cause)) {
        on_change(call->part, NULL);
        return;
    }
    if (cause)
        err = *cause;
    /* Nothing is promised about the GPU memory of a process that has died. */
    else if (port == &call->gpu && port->state == PORT_DONE && call->trainer &&
             channel_hung_up(call->trainer->copier.channel))
        error_format(&err, -ECONNRESET, 0, "it exited during the copy of its GPU shards");
    if (err.code)
        part_fail_for_rank(call->part, call->rank, &err);
    on_change(call->part, NULL);
}

void streams_open_files(struct part *part) {
    if (!frozen_files_offer(part))
        part_fail_for_memory(part);
    for (size_t i = 0; i < part->stream_count; i++)
        pump_start(&part->streams[i].pump);
}

static void start_pumps(struct part *part) {
    struct daemon *daemon = part->job->daemon;
    size_t busy = 0;
    for (size_t i = 0; i < part->stream_count; i++)
        busy += part->streams[i].files.stream_size > 0;
    for (size_t i = 0; i < part->stream_count; i++) {
        struct stream *stream = &part->streams[i];
        stream->pump = (struct pump){
            .workers = daemon->workers,
            .files = &stream->files,
            .depth = pump_share(daemon->io_threads, part->turn.store, busy),
            .bytes_moved = stream->files.in_memory || turn_is_for_snapshot(&part->turn) ? NULL
                           : stream->files.writing ? &daemon->tally.bytes_written
                                                   : &daemon->tally.bytes_read,
            .changed = on_change,
            .context = part,
        };
    }
    if (part->kind != &part_save || rooted_in_memory(part))
        streams_open_files(part);
}

static void on_memory(struct staging_request *request, const struct error *err) {
    struct part *part = CONTAINER_OF(request, struct part, memory);
    part->skipped = request->whole && err && err->code == -ENOSPC;
    for (size_t i = 0; i < request->count; i++)
        part->holds &= !err && request->leases[i].ring_size == request->leases[i].wanted;
    if (request->whole && !err)
        start_pumps(part);
    on_change(part, part->skipped ? NULL : err);
}

void streams_start(struct part *part, uint64_t block_size) {
    struct daemon *daemon = part->job->daemon;
    /* A snapshot that finds no room is skipped, and then has no pumps to stop. */
    part->memory.whole = rooted_in_memory(part);
    if (!part->memory.whole)
        start_pumps(part);
    part->memory.owner = part->job;
    part->memory.unit = block_size;
    part->memory.lasting = part->holds;
    part->memory.brief = part->kind == &part_load;
    part->memory.answer = on_memory;
    staging_pool_request(&daemon->staging_pool, &part->memory);
}

static int note_pinning(struct port *port, const Pb__Progress *progress, struct error *err) {
    (void)err;
    struct job *job = ((struct call *)port->context)->part->job;
    if (progress->pin_failure.len)
        job_warn(
            job, WARNED_OF_PINNING,
            "copies of GPU shards are slower on node %s, since its memory could not be pinned: "
            "%s; see to the driver's log (dmesg)",
            job->daemon->node, show_text(from_binary(progress->pin_failure)).text);
    return 0;
}

/* Blocks before the last `done` may be with a worker already. */
static int take_checksums(struct port *port, const Pb__Progress *progress, struct error *err) {
    const struct stream_files *files = &((struct call *)port->context)->stream->files;
    for (size_t i = 0; i < progress->n_checksums; i++) {
        uint64_t block = progress->checksums[i] >> 32, begin = block * BLOCK_SIZE_DEFAULT;
        if (begin >= port->done && begin + BLOCK_SIZE_DEFAULT <= progress->done) {
            files->checksums[block] = (uint32_t)progress->checksums[i];
            files->given[block] = true;
        }
    }
    return note_pinning(port, progress, err);
}

/* Damage is the checkpoint's fault, and not the rank's. */
static int confirm_checksums(struct port *port, const Pb__Progress *progress, struct error *err) {
    struct call *call = port->context;
    int r = delegation_confirm(&call->delegation, &call->stream->files, progress, err);
    if (r == -EBADMSG)
        part_fail(call->part, err);
    return r;
}

void streams_open_host(struct call *call, const struct lease *lease, Pb__Transfer *transfer) {
    transfer->node_ranks = (uint32_t)call->part->calls.count;
    call->host = (struct port){.changed = on_port, .context = call};
    if (transfer->block_size)
        call->host.inspect = transfer->to_staging ? take_checksums : confirm_checksums;
    /* For a trainer on TCP, the one that copies is a thread of this process. */
    if (call->trainer->pid != getpid())
        staging_lend(lease->staging, call->trainer->pid);
    copier_open(&call->trainer->copier, &call->host, call->message->request, lease, transfer);
}

static void tell_rank(const struct call *call, const Pb__FromDaemon *message) {
    channel_send(call->trainer->copier.channel, message, -1);
}

bool streams_offer_to_gpu_worker(struct call *call, const struct lease *lease,
                                 Pb__Transfer transfer) {
    struct daemon *daemon = call->part->job->daemon;
    transfer.gpu = call->message->call->gpu;
    if (!transfer.gpu || call->gpu_decided)
        return true;
    if (!call->gpu_asked) {
        struct error err;
        call->gpu_asked = true;
        call->gpu = (struct port){.changed = on_port, .context = call, .inspect = note_pinning};
        int r = transfer.gpu->needs_existing_context && !daemon->gpu
                    ? decline_without_context(&err)
                    : gpu_link_open(daemon, &call->gpu, lease, &transfer, call->gpu_socket, &err);
        if (r < 0 && !fall_back(call, &err))
            part_fail(call->part, &err);
    }
    if (!call->trainer || (!call->gpu.answered && !call->gpu_refusal))
        return false;
    Pb__Failure refusal =
        call->gpu_refusal ? error_to_message(call->gpu_refusal) : (Pb__Failure){0};
    Pb__GpuDecision decision = PB__GPU_DECISION__INIT;
    decision.refusal = call->gpu_refusal ? &refusal : NULL;
    tell_rank(call, FROM_DAEMON(call->message->request, GPU_DECISION, gpu_decision, &decision));
    return call->gpu_decided = true;
}

Pb__Transfer streams_transfer_of(const struct call *call) {
    Pb__Transfer transfer = PB__TRANSFER__INIT;
    transfer.to_staging = call->part->kind == &part_save;
    /* The worker needs some end to report. */
    transfer.stream_size = call->stream ? call->stream->files.stream_size : 1;
    transfer.pieces = to_binary(call->pieces);
    return transfer;
}

/* A lazy save's rank checks the staging buffer as it goes, so it must stay behind the worker. */
static uint64_t host_limit(const struct call *call, uint64_t limit) {
    return call_is_lazy(call) && call->gpu.state != PORT_UNUSED ? MIN(limit, call->gpu.done)
                                                                : limit;
}

static void start_copy(struct call *call, uint64_t limit) {
    Pb__Transfer transfer = streams_transfer_of(call);
    transfer.limit = limit;
    if (!streams_offer_to_gpu_worker(call, call->stream->lease, transfer))
        return;
    transfer.limit = host_limit(call, limit);
    transfer.blocks_to_check = call->delegation.blocks.at;
    transfer.n_blocks_to_check = call->delegation.blocks.count;
    if (transfer.to_staging || transfer.n_blocks_to_check)
        transfer.block_size = (uint32_t)call->part->memory.unit;
    call->copy_started = true;
    streams_open_host(call, call->stream->lease, &transfer);
}

static uint64_t copied_by(const struct call *call) {
    if (!call->copy_started)
        return 0;
    return call->gpu.state == PORT_UNUSED ? call->host.done : MIN(call->host.done, call->gpu.done);
}

static bool has_moved_its_bytes(const struct call *call) {
    return !call->borrowing && call->gpu.state != PORT_OPEN &&
           (!call->stream || copied_by(call) == call->stream->files.stream_size);
}

bool call_is_copied(const struct call *call) {
    if (call->part->skipped)
        return call->gpu.state != PORT_OPEN;
    return has_moved_its_bytes(call) && (call->confirmed || !call_is_lazy(call));
}

/* The rank's optimizer need not wait for the other ranks' copies. */
static void tell_copied(struct call *call) {
    if (!call_is_lazy(call) || call->told_copied || !call->trainer || !has_moved_its_bytes(call))
        return;
    Pb__Copied copied = PB__COPIED__INIT;
    tell_rank(call, FROM_DAEMON(call->message->request, COPIED, copied, &copied));
    call->told_copied = true;
}

static void release(struct stream *stream, bool tainted) {
    struct staging_buffer *staging = stream->lease->staging;
    stream->lease->staging = NULL;
    if (staging)
        staging_release(staging, tainted);
}

/* A rank with a single core stalls for every moment that checksums and writes take from it, so on
 * such a node they wait for a copy that is going to be quick. */
static bool yields_to_copy(const struct part *part, const struct stream *stream) {
    return stream->files.writing && part->job->daemon->cpus < 2 * part->calls.count &&
           stream->lease->staging->touched &&
           stream->lease->ring_size >= stream->files.stream_size &&
           !part->calls.at[0]->message->call->gpu && !streams_copied(part);
}

static void advance(struct part *part, struct stream *stream) {
    /* A load changes no tensor until every node has checked what it can. */
    bool may_copy = stream->files.writing || part->all_ready;
    uint64_t copied = stream->files.stream_size;
    for (size_t i = 0; i < part->calls.count; i++)
        if (part->calls.at[i]->stream == stream)
            copied = MIN(copied, copied_by(part->calls.at[i]));
    pump_feed(&stream->pump, stream->lease, yields_to_copy(part, stream) ? 0 : copied);

    uint64_t limit = pump_limit(&stream->pump, stream->lease);
    for (size_t i = 0; may_copy && !part->failed && i < part->calls.count; i++) {
        struct call *call = part->calls.at[i];
        if (call->stream != stream || call->borrowing)
            continue;
        if (!call->copy_started)
            start_copy(call, limit);
        port_allow(&call->host, host_limit(call, limit));
        port_allow(&call->gpu, limit);
    }
    if (copied == stream->files.stream_size && pump_drained(&stream->pump) && !part->holds)
        release(stream, false);
}

void streams_advance(struct part *part) {
    for (size_t i = 0; i < part->stream_count; i++)
        if (part->streams[i].lease->staging && (!part->may_relay || part->all_ready))
            advance(part, &part->streams[i]);
    for (size_t i = 0; !part->failed && i < part->calls.count; i++)
        tell_copied(part->calls.at[i]);
}

bool streams_stop(struct part *part) {
    bool quiet = true, tainted = false;
    staging_pool_cancel(&part->job->daemon->staging_pool, &part->memory);
    for (size_t i = 0; i < part->calls.count; i++) {
        struct call *call = part->calls.at[i];
        port_abandon(&call->host);
        tainted |= call->host.state == PORT_FAILED;
        if (call->gpu.state == PORT_OPEN) {
            gpu_link_cancel(part->job->daemon, &call->gpu);
            quiet = false;
        }
    }
    for (size_t i = 0; i < part->stream_count; i++) {
        pump_cancel(&part->streams[i].pump);
        quiet &= part->streams[i].pump.phase == PUMP_STOPPED;
    }
    for (size_t i = 0; quiet && i < part->stream_count; i++)
        release(&part->streams[i], tainted);
    return quiet;
}

bool streams_copied(const struct part *part) {
    for (size_t i = 0; i < part->calls.count; i++)
        if (!call_is_copied(part->calls.at[i]))
            return false;
    return true;
}

bool streams_done(const struct part *part) {
    for (size_t i = 0; !part->skipped && i < part->stream_count; i++)
        if (part->streams[i].pump.phase != PUMP_DONE)
            return false;
    return streams_copied(part);
}

void streams_tell_progress(const struct part *part) {
    const struct call *first = part->calls.at[0];
    Pb__RequestProgress progress = PB__REQUEST_PROGRESS__INIT;
    for (size_t i = 0; i < part->calls.count; i++) {
        const struct call *call = part->calls.at[i];
        progress.done += call->stream ? copied_by(call) : 0;
        progress.total += call->stream ? call->stream->files.stream_size : 0;
    }
    /* The ranks that share a stream each go through all of it. */
    if (part->stream_count == 1 && progress.total) {
        progress.done /= progress.total / part->streams->files.stream_size;
        progress.total = part->streams->files.stream_size;
    }
    if (first->rank == 0 && first->trainer)
        tell_rank(first, FROM_DAEMON(first->message->request, REQUEST_PROGRESS, request_progress,
                                     &progress));
}

const char *streams_blame_rank(const struct part *part, struct shown *scratch) {
    for (size_t i = 0; i < part->calls.count; i++) {
        const struct call *call = part->calls.at[i];
        bool host = (call->host.state == PORT_OPEN && call->host.done < call->host.limit) ||
                    (call->told_copied && !call->confirmed);
        if (host || (call->gpu.state == PORT_OPEN &&
                     (!call->gpu.answered || !call->stream || call->gpu.done < call->gpu.limit))) {
            snprintf(scratch->text, sizeof scratch->text, "%srank %u to copy",
                     host ? "" : "the GPU of ", call->rank);
            return scratch->text;
        }
    }
    return NULL;
}

void streams_free(struct part *part) {
    for (size_t i = 0; i < part->stream_count; i++)
        stream_files_free(&part->streams[i].files);
    free(part->streams);
    free(part->memory.leases);
    part->streams = NULL;
    part->stream_count = 0;
}
