#include "daemon/member/lending.h"

#include "daemon/gpu/link.h"
#include "daemon/member/streams.h"
#include "daemon/snapshot/memory_store.h"

#define BITE (4 * MIB)

enum {
    MAX_THREADS = 64
};

int lending_locate(struct lending *lending, struct store *store,
                   const struct checkpoint_index *checkpoint_index, struct error *err) {
    lending->locations = new_array(checkpoint_index->files.count, sizeof *lending->locations);
    if (!lending->locations)
        return error_memory(err);
    for (size_t i = 0; i < checkpoint_index->files.count; i++) {
        struct file_location *location = &lending->locations[i];
        const struct stored_file *file = &checkpoint_index->files.at[i];
        struct piece *piece = memory_store_locate(store, file->name, &location->offset);
        location->staging = NO_INDEX;
        if (!piece || file->size > piece->size - location->offset)
            continue;
        /* A rank's files are listed together. */
        if ((!lending->pieces.count || *vec_last(&lending->pieces) != piece) &&
            !vec_push(&lending->pieces, piece))
            return error_memory(err);
        location->staging = (uint32_t)lending->pieces.count - 1;
    }
    return 0;
}

struct inspection {
    const struct lending *lending;
    struct reader reader;
    const vec_segments *segments;
    pthread_mutex_t mutex;
    size_t segment;
    uint64_t done; /* of that segment */
    struct error error;
};

struct inspector {
    struct task task;
    struct inspection *inspection;
};

static void inspect(struct task *task) {
    struct inspection *inspection = CONTAINER_OF(task, struct inspector, task)->inspection;
    pthread_mutex_lock(&inspection->mutex);
    while (!inspection->error.code && inspection->segment < inspection->segments->count) {
        const struct segment *segment = &inspection->segments->at[inspection->segment];
        uint64_t offset = segment->file_offset + inspection->done;
        uint64_t size = MIN(BITE, segment->size - inspection->done);
        if ((inspection->done += size) == segment->size) {
            inspection->segment++;
            inspection->done = 0;
        }
        pthread_mutex_unlock(&inspection->mutex);
        struct file_location home = inspection->lending->locations[segment->file];
        const uint8_t *file =
            inspection->lending->pieces.at[home.staging]->staging->data + home.offset;
        struct error err;
        int r = reader_check(&inspection->reader, segment->file, offset,
                             (struct span){file + offset, size}, &err);
        pthread_mutex_lock(&inspection->mutex);
        if (r < 0)
            inspection->error = err;
    }
    pthread_mutex_unlock(&inspection->mutex);
}

int lending_check(const struct lending *lending, struct store *store,
                  const struct checkpoint_index *checkpoint_index, const struct load_plan *plan,
                  unsigned cpus, struct error *err) {
    struct inspection inspection = {
        .lending = lending,
        .reader = {.store = store, .checkpoint_index = checkpoint_index},
        .segments = &plan->direct_segments,
        .mutex = PTHREAD_MUTEX_INITIALIZER};
    struct inspector inspectors[MAX_THREADS];
    struct pool *pool = plan->direct_segments.count ? pool_new(MAX_THREADS) : NULL;
    for (unsigned i = 1; pool && i < MIN(cpus, MAX_THREADS); i++) {
        inspectors[i] = (struct inspector){.task.run = inspect, .inspection = &inspection};
        pool_submit(pool, &inspectors[i].task);
    }
    inspectors[0].inspection = &inspection;
    inspect(&inspectors[0].task);
    pool_free(pool);
    return inspection.error.code ? error_copy(err, &inspection.error) : 0;
}

static Pb__Transfer transfer_of(const struct lending *lending,
                                const struct direct_copy *direct_copy, struct lease *lease) {
    const struct piece *piece = lending->pieces.at[direct_copy->staging];
    Pb__Transfer transfer = PB__TRANSFER__INIT;
    *lease = lease_of(piece->staging, piece->size);
    transfer_set_staging(&transfer, lease);
    transfer.stream_size = transfer.limit = piece->size;
    transfer.pieces = to_binary(pieces_span(&direct_copy->pieces));
    transfer.is_snapshot = true;
    return transfer;
}

/* The worker opens a call's handles once, so it gets all the loans with the stream. */
static bool offer_to_gpu_worker(const struct lending *lending, struct call *call,
                                const struct rank_load *rank) {
    const Pb__GpuShards *gpu = call->message->call->gpu;
    struct daemon *daemon = call->part->job->daemon;
    size_t count = gpu && !call->gpu_asked ? rank->direct_copies.count : 0;
    Pb__Transfer transfer = streams_transfer_of(call),
                 *direct_copies = new_array(count, sizeof *direct_copies);
    transfer.direct_copies = new_array(count, sizeof *transfer.direct_copies);
    struct error ignored;
    if (count && !gpu->needs_existing_context)
        gpu_link_start(daemon, &ignored);
    bool decided = false;
    if (direct_copies && transfer.direct_copies) {
        for (size_t i = 0; i < count; i++) {
            struct lease lease;
            direct_copies[i] = transfer_of(lending, &rank->direct_copies.at[i], &lease);
            transfer.direct_copies[transfer.n_direct_copies++] = &direct_copies[i];
            gpu_link_send_staging(daemon, lease.staging,
                                  (Pb__StagingBuffer)PB__STAGING_BUFFER__INIT);
        }
        decided =
            streams_offer_to_gpu_worker(call, call->stream ? call->stream->lease : NULL, transfer);
    } else {
        part_fail_for_memory(call->part);
    }
    free(direct_copies);
    free(transfer.direct_copies);
    return decided;
}

void lending_advance(const struct lending *lending, struct call *call,
                     const struct rank_load *rank) {
    if (!call->borrowing || call->host.state == PORT_OPEN || !call->trainer ||
        !offer_to_gpu_worker(lending, call, rank))
        return;
    if (call->direct_copies == rank->direct_copies.count) {
        call->borrowing = false;
        part_advance(call->part);
        return;
    }
    struct lease lease;
    Pb__Transfer transfer =
        transfer_of(lending, &rank->direct_copies.at[call->direct_copies++], &lease);
    streams_open_host(call, &lease, &transfer);
}

void lending_free(struct lending *lending) {
    vec_free(&lending->pieces);
    free(lending->locations);
}
