#include "client/lib/block_checksums.h"

#include "common/copy/crc.h"

struct block_checksum {
    uint32_t checksum;
    bool requested, taken;
};

int block_checksums_init(struct block_checksums *checksums, const Pb__Transfer *transfer,
                         struct error *err) {
    uint64_t block = transfer->block_size;
    *checksums =
        (struct block_checksums){NULL, block, 0, transfer->to_staging, PTHREAD_MUTEX_INITIALIZER};
    if (!block)
        return 0;
    /* No block may span two chunks, or wrap around the end of the ring. */
    if (transfer->chunk_size % block || transfer->ring_size % block)
        return error_set(err, -EBADMSG,
                         "dcpd asked for checksums that do not fit its staging buffer");
    uint64_t count = transfer->stream_size / block;
    if (!(checksums->blocks = new_array(count, sizeof *checksums->blocks)))
        return error_memory(err);
    for (size_t i = 0; i < transfer->n_blocks_to_check; i++)
        if (transfer->blocks_to_check[i] < count)
            checksums->blocks[transfer->blocks_to_check[i]].requested = true;
    return 0;
}

void block_checksums_copy_rows(const struct block_checksums *checksums,
                               const struct copy_kernel *kernel, const struct rows *rows,
                               uint8_t *staging) {
    uint64_t size = checksums->block_size;
    if (!checksums->blocks || !kernel->copy_with_checksum || rows->count != 1 ||
        rows->width < size) {
        host_copy_rows(kernel, rows, staging, checksums->to_staging);
        return;
    }
    uint8_t *shard = (uint8_t *)(uintptr_t)rows->address;
    uint8_t *to = checksums->to_staging ? staging : shard;
    const uint8_t *from = checksums->to_staging ? shard : staging;
    uint64_t done = (size - rows->stream % size) % size;
    kernel->copy(to, from, done);
    for (; rows->width - done >= size; done += size) {
        struct block_checksum *block = &checksums->blocks[(rows->stream + done) / size];
        if ((block->taken = checksums->to_staging || block->requested))
            block->checksum = kernel->copy_with_checksum(to + done, from + done, size);
        else
            kernel->copy(to + done, from + done, size);
    }
    kernel->copy(to + done, from + done, rows->width - done);
}

void block_checksums_complete(const struct block_checksums *checksums, uint64_t begin, uint64_t end,
                              const uint8_t *staging) {
    uint64_t size = checksums->block_size;
    for (uint64_t at = begin; checksums->blocks && at + size <= end; at += size) {
        struct block_checksum *block = &checksums->blocks[at / size];
        if (block->requested && !block->taken)
            block->checksum = checksum_of((struct span){staging + (at - begin), size});
        block->taken |= block->requested;
    }
}

bool block_checksums_collect(struct block_checksums *checksums, uint64_t done, vec_u64 *out) {
    for (; checksums->blocks && checksums->reported < done / checksums->block_size;
         checksums->reported++)
        if (checksums->blocks[checksums->reported].taken &&
            !vec_push(out,
                      checksums->reported << 32 | checksums->blocks[checksums->reported].checksum))
            return false;
    return true;
}

void block_checksums_free(struct block_checksums *checksums) {
    free(checksums->blocks);
}
