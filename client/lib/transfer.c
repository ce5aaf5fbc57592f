#include "client/lib/transfer.h"

#include "client/lib/block_checksums.h"
#include "client/lib/state/wire.h"
#include "common/base/machine.h"
#include "common/copy/copier.h"
#include "common/cuda/pins.h"

/* More threads than this for one rank only contend for the memory bus. */
enum {
    USEFUL_THREADS = 8
};

struct transfer {
    struct transfer_context context;
    uint64_t staging_id, stream_size, ring_size, chunk_size;
    bool *lacks_pages; /* for each chunk of the staging buffer; NULL if this copy populates none */
    struct mapping *mapping;
    bool failed;  /* guarded by checksums.report_mutex */
    bool refused; /* a message of the daemon's has failed, so later ones must not be applied */
    const struct copy_kernel *kernel;
    struct regions host, device;
    struct copier *copier;
    struct block_checksums checksums;
};

static int locate_host(void *context, uint64_t shard, struct shard_memory *memory) {
    const dcp_state *state = ((struct transfer *)context)->context.state;
    if (shard >= state->held.count || !state_shard_memory(state, shard, memory))
        return -EBADMSG;
    return state->held.at[shard].memory == DCP_HOST;
}

static int locate_device(void *context, uint64_t shard, struct shard_memory *memory) {
    int r = locate_host(context, shard, memory);
    if (r != 0)
        return MIN(r, 0);
    memory->route = gpu_shards_own_route(((struct transfer *)context)->context.gpu, shard);
    return memory->route != NO_INDEX;
}

struct chunk {
    const struct transfer *transfer;
    uint64_t begin;
    uint8_t *staging;
};

static int copy_rows(void *context, const struct rows *rows) {
    const struct chunk *chunk = context;
    block_checksums_copy_rows(&chunk->transfer->checksums, chunk->transfer->kernel, rows,
                              chunk->staging + (rows->stream - chunk->begin));
    return 0;
}

static int copy_chunk(void *context, uint64_t begin, uint64_t end, uint8_t *staging,
                      struct error *err) {
    (void)err;
    const struct transfer *transfer = context;
    uint64_t position = (uint64_t)(staging - transfer->mapping->data) / transfer->chunk_size;
    if (transfer->lacks_pages && transfer->lacks_pages[position]) {
        staging_populate(staging, end - begin);
        transfer->lacks_pages[position] = false;
    }
    struct chunk chunk = {transfer, begin, staging};
    regions_walk(&transfer->host, begin, end, copy_rows, &chunk);
    copy_fence();
    block_checksums_complete(&transfer->checksums, begin, end, staging);
    return 0;
}

/* checksums.report_mutex is held. */
static int send_progress(struct transfer *transfer, uint64_t done, struct error *err) {
    if (transfer->context.change_check &&
        change_check_advance(transfer->context.change_check, done, transfer->mapping->data,
                             transfer->ring_size, err) < 0)
        return error_code(err);
    vec_u64 found = {0};
    int r = block_checksums_collect(&transfer->checksums, done, &found) ? 0 : error_memory(err);
    Pb__Progress message = PB__PROGRESS__INIT;
    message.done = done;
    message.checksums = found.at;
    message.n_checksums = found.count;
    struct error unpinned;
    if (transfer->device.list.count && pin_failure(transfer->mapping, &unpinned) < 0)
        message.pin_failure = to_binary(span_of(unpinned.message));
    if (r == 0)
        sender_send(transfer->context.sender,
                    TO_DAEMON(transfer->context.request_id, PROGRESS, progress, &message), -1);
    vec_free(&found);
    return r;
}

static void progress(void *context, uint64_t done) {
    struct transfer *transfer = context;
    struct error err;
    pthread_mutex_lock(&transfer->checksums.report_mutex);
    if (!transfer->failed && (transfer->failed = send_progress(transfer, done, &err) < 0))
        sender_fail_request(transfer->context.sender, transfer->context.request_id, &err);
    pthread_mutex_unlock(&transfer->checksums.report_mutex);
}

static void finished(void *context, const struct error *err) {
    struct transfer *transfer = context;
    if (err)
        sender_fail_request(transfer->context.sender, transfer->context.request_id, err);
    else
        progress(transfer, transfer->stream_size);
}

/* Returns this rank's share of the node's cores, within those that it may use. */
static unsigned thread_count(const struct transfer_context *context, uint32_t node_ranks) {
    if (context->copy_threads)
        return context->copy_threads;
    unsigned share = machine_node_cpus() / MAX(node_ranks, 1);
    return MIN(MIN(share, machine_cpus()), USEFUL_THREADS);
}

/* Fills in one backend for the host, and one for each GPU queue on which this process copies.
 * Returns their number. */
static size_t make_backends(struct transfer *transfer, const Pb__Transfer *message,
                            struct copy_backend *backends) {
    size_t count = 0, queue_count = 0;
    unsigned threads = thread_count(&transfer->context, message->node_ranks);
    backends[count++] = (struct copy_backend){
        copy_chunk, transfer,
        .threads = transfer->context.gpu
                       ? MIN(threads, divide_up(regions_size(&transfer->host), message->chunk_size))
                       : threads};
    struct gpu_queue *queues =
        transfer->device.list.count ? gpu_shards_queues(transfer->context.gpu, &queue_count) : NULL;
    struct gpu_copy work = {&transfer->device, transfer->mapping, transfer->context.is_save};
    for (uint32_t queue = 0; queue < queue_count; queue++)
        if (queues[queue].stream)
            backends[count++] = gpu_queue_backend(&queues[queue], queue, work);
    if (queues && !message->is_snapshot)
        pin_in_background(transfer->mapping, message->ring_size, queues->context, queues->device,
                          transfer->context.pool);
    return count;
}

/* Only a save of host shards populates the pages as it copies. A read maps the pages around it by
 * itself, and for GPU shards the pinning puts the pages near the GPU. Returns false if memory runs
 * out. */
static bool find_missing_pages(struct transfer *transfer) {
    uint64_t populated = transfer->mapping->populated;
    if (!transfer->context.is_save || transfer->context.gpu || populated >= transfer->ring_size)
        return true;
    uint64_t count = transfer->mapping->size / transfer->chunk_size + 1;
    transfer->lacks_pages = new_array(count, sizeof *transfer->lacks_pages);
    for (uint64_t i = populated / transfer->chunk_size; transfer->lacks_pages && i < count; i++)
        transfer->lacks_pages[i] = true;
    return transfer->lacks_pages;
}

int transfer_start(const struct transfer_context *context, const Pb__Transfer *message,
                   struct mapping *mapping, struct transfer **out, struct error *err) {
    static const struct copier_callbacks callbacks = {progress, finished};
    if (message->to_staging != context->is_save || !message->chunk_size)
        return error_set(err, -EBADMSG, "dcpd asked for a copy that does not fit the call");
    struct transfer *transfer = *out = malloc(sizeof *transfer);
    if (!transfer)
        return error_memory(err);
    *transfer = (struct transfer){.context = *context,
                                  .staging_id = message->staging_id,
                                  .stream_size = message->stream_size,
                                  .ring_size = message->ring_size,
                                  .chunk_size = message->chunk_size,
                                  .mapping = mapping_ref(mapping),
                                  .kernel = copy_kernel_best()};
    if (block_checksums_init(&transfer->checksums, message, err) < 0)
        return error_code(err);
    if (!find_missing_pages(transfer))
        return error_memory(err);
    struct span pieces = from_binary(message->pieces);
    int r =
        regions_build(&transfer->host, pieces, message->stream_size, locate_host, transfer, err);
    if (r == 0 && context->gpu)
        r = regions_build(&transfer->device, pieces, message->stream_size, locate_device, transfer,
                          err);
    if (r == 0 && transfer->context.change_check)
        r = change_check_locate(transfer->context.change_check, pieces, err);
    if (r < 0)
        return r;
    if (!transfer->host.list.count && !transfer->device.list.count &&
        !transfer->context.change_check) {
        finished(transfer, NULL);
        return 0;
    }
    struct copy_backend backends[1 + MAX_GPU_QUEUES];
    r = copier_new(&transfer->copier, message, mapping->data, transfer->context.pool, backends,
                   make_backends(transfer, message, backends), &callbacks, transfer, err);
    if (r == 0)
        r = copier_add_positions(transfer->copier, message->positions, message->n_positions, err);
    if ((transfer->refused = r < 0))
        return r;
    if (message->to_staging && !message->n_positions)
        mapping->populated = MAX(mapping->populated, message->ring_size);
    copier_set_limit(transfer->copier, message->limit);
    return 0;
}

void transfer_take_window(struct transfer *transfer, const Pb__Window *window) {
    if (!transfer || !transfer->copier || transfer->refused)
        return;
    struct error err;
    transfer->refused =
        copier_add_positions(transfer->copier, window->positions, window->n_positions, &err) < 0;
    if (transfer->refused)
        finished(transfer, &err);
    else
        copier_set_limit(transfer->copier, window->limit);
}

bool transfer_uses(const struct transfer *transfer, uint64_t staging_id) {
    return transfer && transfer->staging_id == staging_id;
}

void transfer_stop(struct transfer **pointer) {
    struct transfer *transfer = *pointer;
    if (!transfer)
        return;
    copier_free(transfer->copier);
    mapping_unref(transfer->mapping);
    regions_free(&transfer->host);
    regions_free(&transfer->device);
    block_checksums_free(&transfer->checksums);
    free(transfer->lacks_pages);
    free(transfer);
    *pointer = NULL;
}
