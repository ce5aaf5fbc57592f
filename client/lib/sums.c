#include "client/lib/sums.h"

#include "common/copy/crc.h"

struct block_sum {
    uint32_t checksum;
    bool asked, taken;
};

int sums_init(struct sums *sums, const Pb__Transfer *transfer, struct error *err) {
    uint64_t block = transfer->block_size;
    *sums = (struct sums){NULL, block, 0, transfer->to_staging, PTHREAD_MUTEX_INITIALIZER};
    if (!block)
        return 0;
    /* No block may lie across two chunks, or two turns of the ring. */
    if (transfer->chunk_size % block || transfer->ring_size % block)
        return error_set(err, -EBADMSG, "dcpd asked for checksums that do not fit its image");
    uint64_t count = transfer->stream_size / block;
    if (!(sums->blocks = new_array(count, sizeof *sums->blocks)))
        return error_memory(err);
    for (size_t i = 0; i < transfer->n_blocks_to_check; i++)
        if (transfer->blocks_to_check[i] < count)
            sums->blocks[transfer->blocks_to_check[i]].asked = true;
    return 0;
}

void sums_copy_rows(const struct sums *sums, const struct copy_kernel *kernel,
                    const struct rows *rows, uint8_t *staging) {
    uint64_t size = sums->block_size;
    if (!sums->blocks || !kernel->copy_summing || rows->count != 1 || rows->width < size) {
        host_copy_rows(kernel, rows, staging, sums->to_staging);
        return;
    }
    uint8_t *shard = (uint8_t *)(uintptr_t)rows->address;
    uint8_t *to = sums->to_staging ? staging : shard;
    const uint8_t *from = sums->to_staging ? shard : staging;
    uint64_t done = (size - rows->stream % size) % size;
    kernel->copy(to, from, done);
    for (; rows->width - done >= size; done += size) {
        struct block_sum *block = &sums->blocks[(rows->stream + done) / size];
        if ((block->taken = sums->to_staging || block->asked))
            block->checksum = kernel->copy_summing(to + done, from + done, size);
        else
            kernel->copy(to + done, from + done, size);
    }
    kernel->copy(to + done, from + done, rows->width - done);
}

void sums_complete(const struct sums *sums, uint64_t begin, uint64_t end, const uint8_t *staging) {
    uint64_t size = sums->block_size;
    for (uint64_t at = begin; sums->blocks && at + size <= end; at += size) {
        struct block_sum *block = &sums->blocks[at / size];
        if (block->asked && !block->taken)
            block->checksum = checksum_of((struct span){staging + (at - begin), size});
        block->taken |= block->asked;
    }
}

bool sums_collect(struct sums *sums, uint64_t done, vec_u64 *out) {
    for (; sums->blocks && sums->told < done / sums->block_size; sums->told++)
        if (sums->blocks[sums->told].taken &&
            !vec_push(out, sums->told << 32 | sums->blocks[sums->told].checksum))
            return false;
    return true;
}

void sums_free(struct sums *sums) {
    free(sums->blocks);
}
