#include "daemon/member/lending.h"

#include "daemon/gpu/link.h"
#include "daemon/member/streams.h"
#include "daemon/snapshot/memory_store.h"

#define BITE (4 * MIB)

enum {
    MAX_THREADS = 64
};

int lending_locate(struct lending *lending, struct store *store, const struct catalogue *catalogue,
                   struct error *err) {
    lending->residences = new_array(catalogue->files.count, sizeof *lending->residences);
    if (!lending->residences)
        return error_memory(err);
    for (size_t i = 0; i < catalogue->files.count; i++) {
        struct residence *residence = &lending->residences[i];
        const struct stored_file *file = &catalogue->files.at[i];
        struct piece *piece = memory_store_locate(store, file->name, &residence->offset);
        residence->image = NO_INDEX;
        if (!piece || file->size > piece->size - residence->offset)
            continue;
        /* A rank's files are listed together. */
        if ((!lending->pieces.count || *vec_last(&lending->pieces) != piece) &&
            !vec_push(&lending->pieces, piece))
            return error_memory(err);
        residence->image = (uint32_t)lending->pieces.count - 1;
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
        struct residence home = inspection->lending->residences[segment->file];
        const uint8_t *file = inspection->lending->pieces.at[home.image]->image->data + home.offset;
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
                  const struct catalogue *catalogue, const struct load_plan *plan, unsigned cpus,
                  struct error *err) {
    struct inspection inspection = {.lending = lending,
                                    .reader = {.store = store, .catalogue = catalogue},
                                    .segments = &plan->lent,
                                    .mutex = PTHREAD_MUTEX_INITIALIZER};
    struct inspector inspectors[MAX_THREADS];
    struct pool *pool = plan->lent.count ? pool_new(MAX_THREADS) : NULL;
    for (unsigned i = 1; pool && i < MIN(cpus, MAX_THREADS); i++) {
        inspectors[i] = (struct inspector){.task.run = inspect, .inspection = &inspection};
        pool_submit(pool, &inspectors[i].task);
    }
    inspectors[0].inspection = &inspection;
    inspect(&inspectors[0].task);
    pool_free(pool);
    return inspection.error.code ? error_copy(err, &inspection.error) : 0;
}

static Pb__Transfer transfer_of(const struct lending *lending, const struct loan *loan,
                                struct lease *lease) {
    const struct piece *piece = lending->pieces.at[loan->image];
    Pb__Transfer transfer = PB__TRANSFER__INIT;
    *lease = lease_of(piece->image, piece->size);
    transfer_set_image(&transfer, lease);
    transfer.stream_size = transfer.limit = piece->size;
    transfer.pieces = to_binary(pieces_span(&loan->pieces));
    transfer.lent = true;
    return transfer;
}

/* The worker opens a call's handles once, so it gets all the loans with the stream. */
static bool offer_to_gpu_worker(const struct lending *lending, struct call *call,
                                const struct rank_load *rank) {
    const Pb__GpuShards *gpu = call->message->call->gpu;
    struct daemon *daemon = call->part->job->daemon;
    size_t count = gpu && !call->gpu_asked ? rank->loans.count : 0;
    Pb__Transfer transfer = streams_transfer_of(call), *loans = new_array(count, sizeof *loans);
    transfer.loans = new_array(count, sizeof *transfer.loans);
    struct error ignored;
    if (count && !gpu->needs_existing_context)
        gpu_link_start(daemon, &ignored);
    bool decided = false;
    if (loans && transfer.loans) {
        for (size_t i = 0; i < count; i++) {
            struct lease lease;
            loans[i] = transfer_of(lending, &rank->loans.at[i], &lease);
            transfer.loans[transfer.n_loans++] = &loans[i];
            gpu_link_send_image(daemon, lease.image, (Pb__Image)PB__IMAGE__INIT);
        }
        decided =
            streams_offer_to_gpu_worker(call, call->stream ? call->stream->lease : NULL, transfer);
    } else {
        part_fail_for_memory(call->part);
    }
    free(loans);
    free(transfer.loans);
    return decided;
}

void lending_advance(const struct lending *lending, struct call *call,
                     const struct rank_load *rank) {
    if (!call->borrowing || call->host.state == PORT_OPEN || !call->trainer ||
        !offer_to_gpu_worker(lending, call, rank))
        return;
    if (call->loans == rank->loans.count) {
        call->borrowing = false;
        part_advance(call->part);
        return;
    }
    struct lease lease;
    Pb__Transfer transfer = transfer_of(lending, &rank->loans.at[call->loans++], &lease);
    streams_open_host(call, &lease, &transfer);
}

void lending_free(struct lending *lending) {
    vec_free(&lending->pieces);
    free(lending->residences);
}
