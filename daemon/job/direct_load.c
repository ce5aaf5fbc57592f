#include "daemon/job/direct_load.h"

#include "daemon/job/streams.h"
#include "daemon/snapshot/memory_store.h"

int direct_load_locate(struct direct_load *direct, struct store *store,
                       const struct checkpoint_index *index, struct error *err) {
    direct->locations = new_array(index->files.count, sizeof *direct->locations);
    if (!direct->locations)
        return error_memory(err);
    for (size_t i = 0; i < index->files.count; i++) {
        struct file_location *location = &direct->locations[i];
        const struct stored_file *file = &index->files.at[i];
        struct snapshot_buffer *buffer = memory_store_locate(store, file->name, &location->offset);
        location->staging_id = NO_INDEX;
        if (!buffer || file->size > buffer->size - location->offset ||
            index->block_size != BLOCK_SIZE_DEFAULT)
            continue;
        /* A rank's files are listed together. */
        if ((!direct->sources.count || vec_last(&direct->sources)->buffer != buffer) &&
            !vec_push(&direct->sources, (struct direct_source){.buffer = buffer}))
            return error_memory(err);
        location->staging_id = (uint32_t)direct->sources.count - 1;
    }
    return 0;
}

static bool sort_segments(struct direct_load *direct, const struct load_plan *plan) {
    for (size_t i = 0; i < plan->direct_segments.count; i++) {
        struct segment segment = plan->direct_segments.at[i];
        struct file_location location = direct->locations[segment.file];
        segment.stream_offset = location.offset + segment.file_offset;
        if (!vec_push(&direct->sources.at[location.staging_id].segments, segment))
            return false;
    }
    return true;
}

static struct checked_blocks blocks_of(struct direct_source *source,
                                       const struct checkpoint_index *index) {
    return (struct checked_blocks){index, &source->segments, source->buffer->size,
                                   &source->assigned};
}

static struct rank_checks *checks_of(const struct direct_load *direct, size_t call,
                                     uint32_t source) {
    return &direct->checks[call * direct->sources.count + source];
}

static bool assign_blocks(struct direct_load *direct, const struct round *round,
                          const struct checkpoint_index *index, const struct rank_load *ranks) {
    size_t count = round->calls.count * direct->sources.count;
    bool ok = (direct->checks = new_array(count, sizeof *direct->checks));
    direct->check_count = ok ? count : 0;
    for (size_t call = 0; ok && call < round->calls.count; call++) {
        const struct rank_load *rank = &ranks[call];
        for (size_t i = 0; ok && call_has_only_host_shards(round->calls.at[call]) &&
                           i < rank->direct_copies.count;
             i++) {
            const struct direct_copy *copy = &rank->direct_copies.at[i];
            ok = rank_checks_assign(checks_of(direct, call, copy->staging_id),
                                    blocks_of(&direct->sources.at[copy->staging_id], index),
                                    rank->wanted, &copy->pieces);
        }
    }
    return ok;
}

int direct_load_verify(struct direct_load *direct, const struct round *round,
                       const struct checkpoint_index *index, const struct load_plan *plan,
                       const struct rank_load *ranks, struct error *err) {
    if (!direct->sources.count)
        return 0;
    const struct node *node = round->job->node;
    struct reader reader = {.store = round->folder.store, .checkpoint_index = index};
    int r = sort_segments(direct, plan) && assign_blocks(direct, round, index, ranks)
                ? 0
                : error_memory(err);
    for (size_t i = 0; r == 0 && i < direct->sources.count; i++) {
        struct direct_source *source = &direct->sources.at[i];
        r = verify_unassigned(blocks_of(source, index), source->buffer->staging->data, &reader,
                              MIN(node->cpus, node->io_threads), err);
    }
    return r;
}

static Pb__Transfer transfer_of(const struct direct_load *direct, const struct direct_copy *copy,
                                struct allocation *allocation) {
    const struct snapshot_buffer *buffer = direct->sources.at[copy->staging_id].buffer;
    Pb__Transfer transfer = PB__TRANSFER__INIT;
    *allocation = allocation_of(buffer->staging, buffer->size);
    transfer_set_staging(&transfer, allocation);
    transfer.stream_size = transfer.limit = buffer->size;
    transfer.pieces = to_binary(pieces_span(&copy->pieces));
    transfer.is_snapshot = true;
    return transfer;
}

/* The CUDA worker opens a call's handles only once, so it gets all the direct copies together with
 * the stream. Returns whether the rank may start its own copies. */
static bool offer_to_gpu_worker(const struct direct_load *direct, struct call *call,
                                const struct rank_load *rank) {
    const Pb__GpuShards *shards = call->body->gpu;
    struct gpu_process *gpu = call->round->job->jobs->gpu;
    size_t count = shards && call->gpu_choice == GPU_UNASKED ? rank->direct_copies.count : 0;
    Pb__Transfer transfer = streams_transfer_of(call), *copies = new_array(count, sizeof *copies);
    transfer.direct_copies = new_array(count, sizeof *transfer.direct_copies);
    struct error ignored;
    if (count && !shards->needs_existing_context)
        gpu_process_start(gpu, &ignored);
    bool decided = false;
    if (copies && transfer.direct_copies) {
        for (size_t i = 0; i < count; i++) {
            struct allocation allocation;
            copies[i] = transfer_of(direct, &rank->direct_copies.at[i], &allocation);
            transfer.direct_copies[transfer.n_direct_copies++] = &copies[i];
            gpu_process_send_staging(gpu, allocation.staging,
                                     (Pb__StagingBuffer)PB__STAGING_BUFFER__INIT);
        }
        decided = streams_offer_to_gpu_worker(call, call->stream ? call->stream->allocation : NULL,
                                              transfer);
    } else {
        round_fail_for_memory(call->round);
    }
    free(copies);
    free(transfer.direct_copies);
    return decided;
}

void direct_load_advance(const struct direct_load *direct, struct round *round, size_t number,
                         const struct rank_load *rank) {
    struct call *call = round->calls.at[number];
    if (!call->copying_directly || call->host.state == SESSION_OPEN || !call->trainer ||
        !offer_to_gpu_worker(direct, call, rank))
        return;
    if (call->direct_copies_started == rank->direct_copies.count) {
        call->copying_directly = false;
        round_wake(round);
        return;
    }
    const struct direct_copy *copy = &rank->direct_copies.at[call->direct_copies_started++];
    struct allocation allocation;
    Pb__Transfer transfer = transfer_of(direct, copy, &allocation);
    streams_open_host(call, &allocation, &transfer, checks_of(direct, number, copy->staging_id));
}

void direct_load_free(struct direct_load *direct) {
    for (size_t i = 0; i < direct->sources.count; i++) {
        vec_free(&direct->sources.at[i].segments);
        free(direct->sources.at[i].assigned);
    }
    for (size_t i = 0; i < direct->check_count; i++)
        rank_checks_free(&direct->checks[i]);
    vec_free(&direct->sources);
    free(direct->locations);
    free(direct->checks);
}
