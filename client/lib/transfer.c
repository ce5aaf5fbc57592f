#include "client/lib/transfer.h"

#include "client/lib/gpu/shards.h"
#include "client/lib/state_wire.h"
#include "client/lib/sums.h"
#include "common/base/machine.h"
#include "common/copy/mover.h"
#include "common/cuda/pins.h"

/* More threads than this for one rank only contend for the memory bus. */
enum {
    USEFUL_THREADS = 8
};

struct transfer {
    dcp_client *client;
    uint64_t request, staging, stream_size, ring_size;
    uint64_t populated; /* of the staging buffer, by earlier transfers */
    bool to_staging;
    struct mapping *mapping;
    struct watch *watch; /* NULL unless it is a lazy save */
    bool failed;         /* under sums.telling */
    const dcp_state *state;
    const struct gpu_shards *gpu;
    const struct copy_kernel *kernel;
    struct regions host, device;
    struct mover *mover;
    struct sums sums;
};

static int locate_host(void *context, uint64_t shard, struct shard_memory *memory) {
    const dcp_state *state = ((struct transfer *)context)->state;
    if (shard >= state->held.count || !state_shard_memory(state, shard, memory))
        return -EBADMSG;
    return state->held.at[shard].memory == DCP_HOST;
}

static int locate_device(void *context, uint64_t shard, struct shard_memory *memory) {
    int r = locate_host(context, shard, memory);
    if (r != 0)
        return MIN(r, 0);
    memory->lane = gpu_shards_own_route(((struct transfer *)context)->gpu, shard);
    return memory->lane != NO_INDEX;
}

struct chunk {
    const struct transfer *transfer;
    uint64_t begin;
    uint8_t *staging;
};

static int copy_rows(void *context, const struct rows *rows) {
    const struct chunk *chunk = context;
    sums_copy_rows(&chunk->transfer->sums, chunk->transfer->kernel, rows,
                   chunk->staging + (rows->stream - chunk->begin));
    return 0;
}

static int copy_chunk(void *context, uint64_t begin, uint64_t end, uint8_t *staging,
                      struct error *err) {
    (void)err;
    const struct transfer *transfer = context;
    /* A read maps the pages around it by itself, and pinning puts them near the GPU. */
    if (transfer->to_staging && begin < transfer->ring_size && end > transfer->populated &&
        !transfer->gpu)
        staging_populate(staging, end - begin);
    struct chunk chunk = {transfer, begin, staging};
    regions_walk(&transfer->host, begin, end, copy_rows, &chunk);
    copy_fence();
    sums_complete(&transfer->sums, begin, end, staging);
    return 0;
}

/* sums.telling is held. */
static int tell_progress(struct transfer *transfer, uint64_t done, struct error *err) {
    if (transfer->watch &&
        watch_check(transfer->watch, done, transfer->mapping->data, transfer->ring_size, err) < 0)
        return error_code(err);
    vec_u64 found = {0};
    int r = sums_collect(&transfer->sums, done, &found) ? 0 : error_memory(err);
    Pb__Progress message = PB__PROGRESS__INIT;
    message.done = done;
    message.checksums = found.at;
    message.n_checksums = found.count;
    struct error unpinned;
    if (transfer->device.list.count && pin_failure(transfer->mapping, &unpinned) < 0)
        message.pin_failure = to_binary(span_of(unpinned.message));
    if (r == 0)
        client_tell(transfer->client, TO_DAEMON(transfer->request, PROGRESS, progress, &message),
                    -1);
    vec_free(&found);
    return r;
}

static void progress(void *context, uint64_t done) {
    struct transfer *transfer = context;
    struct error err;
    pthread_mutex_lock(&transfer->sums.telling);
    if (!transfer->failed && (transfer->failed = tell_progress(transfer, done, &err) < 0))
        client_give_up(transfer->client, transfer->request, &err);
    pthread_mutex_unlock(&transfer->sums.telling);
}

static void finished(void *context, const struct error *err) {
    struct transfer *transfer = context;
    if (err)
        client_give_up(transfer->client, transfer->request, err);
    else
        progress(transfer, transfer->stream_size);
}

/* This rank's share of the node, within the cores that it may use. */
static unsigned thread_count(const dcp_client *client, uint32_t node_ranks) {
    if (client->copy_threads)
        return client->copy_threads;
    unsigned share = machine_node_cpus() / MAX(node_ranks, 1);
    return MIN(MIN(share, machine_cpus()), USEFUL_THREADS);
}

/* One for the host, and one for each GPU that this process copies from. Returns their number. */
static size_t make_tracks(struct transfer *transfer, const Pb__Transfer *message,
                          struct mover_track *tracks) {
    size_t count = 0, lane_count = 0;
    unsigned threads = thread_count(transfer->client, message->node_ranks);
    tracks[count++] = (struct mover_track){
        copy_chunk, transfer,
        .threads = transfer->gpu
                       ? MIN(threads, divide_up(regions_size(&transfer->host), message->chunk_size))
                       : threads};
    struct gpu_lane *lanes =
        transfer->device.list.count ? gpu_shards_lanes(transfer->gpu, &lane_count) : NULL;
    struct gpu_copy work = {&transfer->device, transfer->mapping, transfer->to_staging};
    for (uint32_t lane = 0; lane < lane_count; lane++)
        if (lanes[lane].stream)
            tracks[count++] = gpu_lane_track(&lanes[lane], lane, work);
    if (lanes && !message->is_snapshot)
        pin_in_background(transfer->mapping, message->ring_size, lanes->context, lanes->device,
                          transfer->client->pool);
    return count;
}

int transfer_start(dcp_request *request, const Pb__Transfer *message, struct mapping *mapping,
                   struct error *err) {
    static const struct mover_calls calls = {progress, finished};
    if (message->to_staging != (request->kind == REQUEST_SAVE) || !message->chunk_size)
        return error_set(err, -EBADMSG, "dcpd asked for a copy that does not fit the call");
    struct transfer *transfer = request->transfer = malloc(sizeof *transfer);
    if (!transfer)
        return error_memory(err);
    *transfer = (struct transfer){.client = request->client,
                                  .request = request->id,
                                  .staging = message->staging_id,
                                  .stream_size = message->stream_size,
                                  .ring_size = message->ring_size,
                                  .populated = mapping->populated,
                                  .to_staging = message->to_staging,
                                  .mapping = mapping_ref(mapping),
                                  .watch = request->lazy ? &request->client->watch : NULL,
                                  .state = request->state,
                                  .gpu = request->gpu,
                                  .kernel = copy_kernel_best()};
    if (sums_init(&transfer->sums, message, err) < 0)
        return error_code(err);
    struct span pieces = from_binary(message->pieces);
    int r =
        regions_build(&transfer->host, pieces, message->stream_size, locate_host, transfer, err);
    if (r == 0 && request->gpu)
        r = regions_build(&transfer->device, pieces, message->stream_size, locate_device, transfer,
                          err);
    if (r == 0 && transfer->watch)
        r = watch_locate(transfer->watch, pieces, err);
    if (r < 0)
        return r;
    if (!transfer->host.list.count && !transfer->device.list.count && !transfer->watch) {
        finished(transfer, NULL);
        return 0;
    }
    struct mover_track tracks[1 + MAX_LANES];
    r = mover_new(&transfer->mover, message, mapping->data, request->client->pool, tracks,
                  make_tracks(transfer, message, tracks), &calls, transfer, err);
    if (r < 0)
        return r;
    if (message->to_staging)
        mapping->populated = MAX(mapping->populated, message->ring_size);
    mover_allow(transfer->mover, message->limit);
    return 0;
}

void transfer_allow(struct transfer *transfer, uint64_t limit) {
    if (transfer && transfer->mover)
        mover_allow(transfer->mover, limit);
}

bool transfer_uses(const struct transfer *transfer, uint64_t staging) {
    return transfer && transfer->staging == staging;
}

void transfer_stop(dcp_request *request) {
    struct transfer *transfer = request->transfer;
    if (!transfer)
        return;
    mover_free(transfer->mover);
    mapping_unref(transfer->mapping);
    regions_free(&transfer->host);
    regions_free(&transfer->device);
    sums_free(&transfer->sums);
    free(transfer);
    request->transfer = NULL;
}
