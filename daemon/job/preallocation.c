#include "daemon/job/preallocation.h"

#include <unistd.h>

#include "daemon/job/streams.h"

void preallocation_try_transports(struct round *round) {
    for (size_t i = 0; !round_has_failed(round) && i < round->calls.count; i++) {
        struct call *call = round->calls.at[i];
        if (call->stream)
            streams_offer_to_gpu_worker(call, NULL, streams_transfer_of(call));
    }
}

static enum copier_kind choose_copier(const struct call *call) {
    const Pb__Call *message = call->body;
    return !message->n_transport_bytes          ? COPIED_ON_HOST
           : message->gpu && !call->gpu_refusal ? COPIED_BY_GPU_WORKER
                                                : COPIED_FROM_GPU_BY_TRAINER;
}

static void prepare(void *context, struct staging_buffer *staging) {
    const struct call *call = context;
    Pb__StagingBuffer message = PB__STAGING_BUFFER__INIT;
    message.preparation = choose_copier(call) == COPIED_ON_HOST
                              ? PB__STAGING_BUFFER__PREPARATION__POPULATE
                              : PB__STAGING_BUFFER__PREPARATION__PIN;
    if (choose_copier(call) == COPIED_BY_GPU_WORKER) {
        message.gpu = call->body->gpu->devices[0]->uuid;
        gpu_process_send_staging(call->round->job->jobs->gpu, staging, message);
    } else {
        staging_note_mapper(staging, call->trainer->pid);
        copy_process_send_staging(&call->trainer->process, staging, message);
    }
}

void preallocation_start(struct round *round, unsigned count) {
    struct staging_pool *staging_pool = round->job->jobs->staging_pool;
    bool measured = false;
    for (size_t i = 0; i < round->calls.count; i++) {
        struct call *call = round->calls.at[i];
        struct trainer *trainer = call->trainer;
        /* A trainer on TCP has no staging buffer of this node's. */
        if (!trainer || !call->stream || trainer->pid == getpid())
            continue;
        const struct allocation *allocation = call->stream->allocation;
        enum copier_kind copier = choose_copier(call);
        trainer->needs_no_gpu_worker = copier == COPIED_FROM_GPU_BY_TRAINER;
        if (!count || (trainer->preallocated_size == allocation->wanted &&
                       trainer->preallocated_for == copier))
            continue;
        if (!measured)
            staging_pool_measure(staging_pool, &round->job->member);
        measured = true;
        trainer->preallocated_size = allocation->wanted;
        trainer->preallocated_for = copier;
        staging_pool_provide(staging_pool, &round->job->member, allocation, count, prepare, call);
    }
}
