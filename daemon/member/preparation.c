#include "daemon/member/preparation.h"

#include <unistd.h>

#include "daemon/gpu/link.h"
#include "daemon/member/streams.h"

void preparation_try_transports(struct part *part) {
    for (size_t i = 0; !part->failed && i < part->calls.count; i++) {
        struct call *call = part->calls.at[i];
        if (call->stream)
            streams_offer_to_gpu_worker(call, NULL, streams_transfer_of(call));
    }
}

static enum copier_kind copier_of(const struct call *call) {
    const Pb__Call *message = call->message->call;
    return !message->n_transport_bytes          ? COPIED_ON_HOST
           : message->gpu && !call->gpu_refusal ? COPIED_BY_GPU_WORKER
                                                : COPIED_FROM_GPU_BY_TRAINER;
}

static void prepare(void *context, struct staging_buffer *staging) {
    const struct call *call = context;
    Pb__StagingBuffer message = PB__STAGING_BUFFER__INIT;
    message.preparation = copier_of(call) == COPIED_ON_HOST
                              ? PB__STAGING_BUFFER__PREPARATION__POPULATE
                              : PB__STAGING_BUFFER__PREPARATION__PIN;
    if (copier_of(call) == COPIED_BY_GPU_WORKER) {
        message.gpu = call->message->call->gpu->devices[0]->uuid;
        gpu_link_send_staging(call->part->job->daemon, staging, message);
    } else {
        staging_lend(staging, call->trainer->pid);
        copier_send_staging(&call->trainer->copier, staging, message);
    }
}

void preparation_start(struct part *part, unsigned count) {
    struct staging_pool *staging_pool = &part->job->daemon->staging_pool;
    bool measured = false;
    for (size_t i = 0; i < part->calls.count; i++) {
        struct call *call = part->calls.at[i];
        struct trainer *trainer = call->trainer;
        /* A trainer on TCP has no staging buffer of this node's. */
        if (!trainer || !call->stream || trainer->pid == getpid())
            continue;
        const struct lease *lease = call->stream->lease;
        enum copier_kind copier = copier_of(call);
        trainer->needs_no_gpu_worker = copier == COPIED_FROM_GPU_BY_TRAINER;
        if (!count || (trainer->prepared_size == lease->wanted && trainer->prepared_for == copier))
            continue;
        if (!measured)
            staging_pool_measure(staging_pool, part->job);
        measured = true;
        trainer->prepared_size = lease->wanted;
        trainer->prepared_for = copier;
        staging_pool_provide(staging_pool, part->job, lease, count, prepare, call);
    }
}
