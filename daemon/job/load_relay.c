#include "daemon/job/load_relay.h"

#include <unistd.h>

#include "common/base/message.h"
#include "daemon/job/statistics.h"

/* The most ranges of all members together, so that the coordinator's choice stays quick. */
#define MAX_RANGES (1 << 20)

void load_relay_offer(struct load_relay *load_relay, struct round *round,
                      const struct load_plan *plan) {
    *load_relay = (struct load_relay){round, plan, .wanted = PB__FILE_RANGES__INIT};
    bool allowed = true;
    for (size_t i = round->calls.count; i--;) {
        const Pb__GpuShards *gpu = round->calls.at[i]->body->gpu;
        load_relay->gpu = gpu ? gpu : load_relay->gpu;
        allowed &= !gpu || gpu->relay != PB__GPU_SHARDS__RELAY__OFF;
    }
    uint64_t nodes = divide_up(round->job->member.job.world_size, MAX(round->calls.count, 1));
    round->streams.may_relay =
        allowed && load_relay->gpu && nodes > 1 && plan->segments.count * nodes <= MAX_RANGES &&
        relay_list_wanted(plan, round->streams.at->files.reader.checkpoint_index,
                          &load_relay->words);
    load_relay->wanted.words = load_relay->words.at;
    load_relay->wanted.n_words = load_relay->words.count;
    load_relay->wanted.eager =
        load_relay->gpu && load_relay->gpu->relay == PB__GPU_SHARDS__RELAY__ON;
}

static void log_fallback(const struct load_relay *load_relay, const struct error *fault) {
    load_relay->round->job->node->metrics.fallbacks[FALLBACK_NO_NCCL]++;
    log_about(LOG_WARNING, round_subject(load_relay->round, -1),
              "this node reads without NCCL, since %s", fault->message);
}

static void make_id(struct work *work) {
    struct load_relay *load_relay = CONTAINER_OF(work, struct load_relay, making_id);
    if (load_relay->relay)
        relay_make_id(load_relay->relay, &load_relay->nccl_id);
}

static void send_id(struct work *work) {
    struct load_relay *load_relay = CONTAINER_OF(work, struct load_relay, making_id);
    Pb__RelayId message = PB__RELAY_ID__INIT;
    message.id = to_binary(buffer_span(&load_relay->nccl_id));
    round_send(load_relay->round,
               REPORT(load_relay->round->core.sequence, RELAY_ID, relay_id, &message));
    load_relay->round->working = false;
    round_wake(load_relay->round);
}

static int read_through_relay(void *relay, const struct segment *segment, uint64_t at,
                              uint8_t *data, size_t size, struct error *err) {
    return relay_read(relay, segment->file, segment->file_offset + at - segment->stream_offset,
                      data, size, err);
}

void load_relay_begin(struct load_relay *load_relay, const Pb__RelayRole *message) {
    struct round *round = load_relay->round;
    struct stream_files *files = &round->streams.at->files;
    struct error err;
    int socket = -1;
    /* The fallback must come before the load's own deadline. */
    uint64_t timeout_ms =
        MIN(round->job->member.job.silence_ms, round->job->member.job.timeout_ms / 4);
    if (relay_new(message, load_relay->gpu, load_relay->plan, &files->reader, timeout_ms,
                  &load_relay->relay, &socket, &err) < 0) {
        log_fallback(load_relay, &err);
    } else {
        /* If the CUDA worker cannot be started, the relay finds the socket closed and reads from
         * storage. */
        gpu_process_relay(round->job->jobs->gpu, socket, &err);
        close(socket);
        /* Only the relay knows what it reads and what it is sent. */
        round->streams.at->pipeline.bytes_moved = NULL;
        round->streams.at->pipeline.move = read_through_relay;
        round->streams.at->pipeline.move_context = load_relay->relay;
    }
    if (message->rank == 0) {
        round->working = true;
        load_relay->making_id = (struct work){.run = make_id, .done = send_id};
        work_submit(round->job->node->workers, &load_relay->making_id);
    }
}

void load_relay_receive_id(struct load_relay *load_relay, struct span id) {
    if (load_relay->relay)
        relay_accept(load_relay->relay, id);
}

void load_relay_interrupt(struct load_relay *load_relay) {
    if (load_relay->relay)
        relay_interrupt(load_relay->relay);
}

void load_relay_end(struct load_relay *load_relay) {
    vec_free(&load_relay->words);
    buffer_free(&load_relay->nccl_id);
    if (!load_relay->relay)
        return;
    struct relay_totals totals;
    relay_free(load_relay->relay, &totals);
    if (totals.fault.code && !round_has_failed(load_relay->round))
        log_fallback(load_relay, &totals.fault);
    struct metrics *metrics = &load_relay->round->job->node->metrics;
    metrics->bytes_read += totals.read + totals.read_alone;
    metrics->bytes_relayed += totals.taken - MIN(totals.read, totals.taken);
}
