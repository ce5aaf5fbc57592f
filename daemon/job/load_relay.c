#include "daemon/job/load_relay.h"

#include <unistd.h>

#include "common/base/message.h"
#include "daemon/job/statistics.h"

/* Of all members together, so that the coordinator's choice stays quick. */
#define MAX_RANGES (1 << 20)

void load_relay_offer(struct load_relay *relaying, struct round *round,
                      const struct load_plan *plan) {
    *relaying = (struct load_relay){round, plan, .wanted = PB__FILE_RANGES__INIT};
    bool allowed = true;
    for (size_t i = round->calls.count; i--;) {
        const Pb__GpuShards *gpu = round->calls.at[i]->body->gpu;
        relaying->gpu = gpu ? gpu : relaying->gpu;
        allowed &= !gpu || gpu->relay != PB__GPU_SHARDS__RELAY__OFF;
    }
    uint64_t nodes = divide_up(round->job->member.job.world_size, MAX(round->calls.count, 1));
    round->streams.may_relay =
        allowed && relaying->gpu && nodes > 1 && plan->segments.count * nodes <= MAX_RANGES &&
        relay_list_wanted(plan, round->streams.at->files.reader.checkpoint_index, &relaying->words);
    relaying->wanted.words = relaying->words.at;
    relaying->wanted.n_words = relaying->words.count;
    relaying->wanted.eager = relaying->gpu && relaying->gpu->relay == PB__GPU_SHARDS__RELAY__ON;
}

static void tell_fault(const struct load_relay *relaying, const struct error *fault) {
    relaying->round->job->node->metrics.fallbacks[FALLBACK_NO_NCCL]++;
    log_about(LOG_WARNING, round_subject(relaying->round, -1),
              "this node reads without NCCL, since %s", fault->message);
}

static void make_id(struct work *work) {
    struct load_relay *relaying = CONTAINER_OF(work, struct load_relay, making_id);
    if (relaying->relay)
        relay_make_id(relaying->relay, &relaying->nccl_id);
}

static void send_id(struct work *work) {
    struct load_relay *relaying = CONTAINER_OF(work, struct load_relay, making_id);
    Pb__RelayId message = PB__RELAY_ID__INIT;
    message.id = to_binary(buffer_span(&relaying->nccl_id));
    round_send(relaying->round,
               REPORT(relaying->round->core.sequence, RELAY_ID, relay_id, &message));
    relaying->round->working = false;
    round_wake(relaying->round);
}

static int read_through_relay(void *relay, const struct segment *segment, uint64_t at,
                              uint8_t *data, size_t size, struct error *err) {
    return relay_read(relay, segment->file, segment->file_offset + at - segment->stream_offset,
                      data, size, err);
}

void load_relay_begin(struct load_relay *relaying, const Pb__RelayRole *message) {
    struct round *round = relaying->round;
    struct stream_files *files = &round->streams.at->files;
    struct error err;
    int socket = -1;
    /* The fallback must come before the load's own deadline. */
    uint64_t timeout_ms =
        MIN(round->job->member.job.silence_ms, round->job->member.job.timeout_ms / 4);
    if (relay_new(message, relaying->gpu, relaying->plan, &files->reader, timeout_ms,
                  &relaying->relay, &socket, &err) < 0) {
        tell_fault(relaying, &err);
    } else {
        /* Without a worker, the socket is found closed. */
        gpu_process_relay(round->job->jobs->gpu, socket, &err);
        close(socket);
        /* Only the relay knows what it reads and what it is sent. */
        round->streams.at->pipeline.bytes_moved = NULL;
        round->streams.at->pipeline.move = read_through_relay;
        round->streams.at->pipeline.move_context = relaying->relay;
    }
    if (message->rank == 0) {
        round->working = true;
        relaying->making_id = (struct work){.run = make_id, .done = send_id};
        work_submit(round->job->node->workers, &relaying->making_id);
    }
}

void load_relay_receive_id(struct load_relay *relaying, struct span id) {
    if (relaying->relay)
        relay_accept(relaying->relay, id);
}

void load_relay_interrupt(struct load_relay *relaying) {
    if (relaying->relay)
        relay_interrupt(relaying->relay);
}

void load_relay_end(struct load_relay *relaying) {
    vec_free(&relaying->words);
    buffer_free(&relaying->nccl_id);
    if (!relaying->relay)
        return;
    struct relay_totals totals;
    relay_free(relaying->relay, &totals);
    if (totals.fault.code && !round_has_failed(relaying->round))
        tell_fault(relaying, &totals.fault);
    struct metrics *metrics = &relaying->round->job->node->metrics;
    metrics->bytes_read += totals.read + totals.read_alone;
    metrics->bytes_relayed += totals.taken - MIN(totals.read, totals.taken);
}
