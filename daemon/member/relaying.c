#include "daemon/member/relaying.h"

#include <unistd.h>

#include "common/base/message.h"
#include "daemon/gpu/link.h"
#include "daemon/member/account.h"

/* Of all members together, so that the coordinator's choice stays quick. */
#define MAX_STRETCHES (1 << 20)

void relaying_offer(struct relaying *relaying, struct part *part, const struct load_plan *plan) {
    *relaying = (struct relaying){part, plan, .wanted = PB__STRETCHES__INIT};
    bool allowed = true;
    for (size_t i = part->calls.count; i--;) {
        const Pb__GpuShards *gpu = part->calls.at[i]->message->call->gpu;
        relaying->gpu = gpu ? gpu : relaying->gpu;
        allowed &= !gpu || gpu->relay != PB__GPU_SHARDS__RELAY__OFF;
    }
    uint64_t nodes = divide_up(part->job->world_size, MAX(part->calls.count, 1));
    part->may_relay =
        allowed && relaying->gpu && nodes > 1 && plan->segments.count * nodes <= MAX_STRETCHES &&
        relay_list_wanted(plan, part->streams->files.reader.checkpoint_index, &relaying->words);
    relaying->wanted.words = relaying->words.at;
    relaying->wanted.n_words = relaying->words.count;
    relaying->wanted.eager = relaying->gpu && relaying->gpu->relay == PB__GPU_SHARDS__RELAY__ON;
}

static void tell_fault(const struct relaying *relaying, const struct error *fault) {
    relaying->part->job->daemon->tally.fallbacks[FALLBACK_NO_NCCL]++;
    log_about(LOG_WARNING, account_subject(relaying->part, -1),
              "this node reads without NCCL, since %s", fault->message);
}

static void invite(struct work *work) {
    struct relaying *relaying = CONTAINER_OF(work, struct relaying, inviting);
    if (relaying->relay)
        relay_make_invitation(relaying->relay, &relaying->invitation);
}

static void invited(struct work *work) {
    struct relaying *relaying = CONTAINER_OF(work, struct relaying, inviting);
    Pb__Report report = PB__REPORT__INIT;
    report.kind = PB__REPORT__KIND__INVITE;
    report.invitation = to_binary(buffer_span(&relaying->invitation));
    part_report(relaying->part, &report);
    relaying->part->working = false;
    part_advance(relaying->part);
}

static int read_through_relay(void *relay, const struct segment *segment, uint64_t at,
                              uint8_t *data, size_t size, struct error *err) {
    return relay_read(relay, segment->file, segment->file_offset + at - segment->stream_offset,
                      data, size, err);
}

static void begin(struct relaying *relaying, const Pb__RelayPart *message) {
    struct part *part = relaying->part;
    struct stream_files *files = &part->streams->files;
    struct error err;
    int socket = -1;
    /* The fallback must come before the load's own deadline. */
    uint64_t timeout_ms = MIN(part->job->silence_ms, part->job->timeout_ms / 4);
    if (relay_new(message, relaying->gpu, relaying->plan, &files->reader, timeout_ms,
                  &relaying->relay, &socket, &err) < 0) {
        tell_fault(relaying, &err);
    } else {
        /* Without a worker, the socket is found closed. */
        gpu_link_relay(part->job->daemon, socket, &err);
        close(socket);
        /* Only the relay knows what it reads and what it is sent. */
        part->streams->pump.bytes_moved = NULL;
        part->streams->pump.move = read_through_relay;
        part->streams->pump.move_context = relaying->relay;
    }
    if (message->rank == 0) {
        part->working = true;
        relaying->inviting = (struct work){.run = invite, .done = invited};
        work_submit(part->job->daemon->workers, &relaying->inviting);
    }
}

void relaying_obey(struct relaying *relaying, const Pb__Order *order) {
    const struct part *part = relaying->part;
    if (order->kind == PB__ORDER__KIND__INVITE && relaying->relay)
        relay_accept(relaying->relay, from_binary(order->invitation));
    else if (order->kind == PB__ORDER__KIND__ALL_READY && order->relay && part->may_relay &&
             !part->all_ready && !part->failed)
        begin(relaying, order->relay);
}

void relaying_interrupt(struct relaying *relaying) {
    if (relaying->relay)
        relay_interrupt(relaying->relay);
}

void relaying_end(struct relaying *relaying) {
    vec_free(&relaying->words);
    buffer_free(&relaying->invitation);
    if (!relaying->relay)
        return;
    struct relay_totals totals;
    relay_free(relaying->relay, &totals);
    if (totals.fault.code && !relaying->part->failed)
        tell_fault(relaying, &totals.fault);
    struct tally *tally = &relaying->part->job->daemon->tally;
    tally->bytes_read += totals.read + totals.read_alone;
    tally->bytes_relayed += totals.taken - MIN(totals.read, totals.taken);
}
