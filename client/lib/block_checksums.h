/* The checksums that a transfer computes while it copies, so that the daemon need not read those
 * blocks again. A save computes the checksum of every block that lies within one contiguous row. A
 * load computes those that the daemon requests. */
#pragma once

#include <pthread.h>

#include "common/copy/host.h"
#include "proto/client.pb-c.h"

struct block_checksums {
    struct block_checksum *blocks; /* NULL if the transfer computes no checksums */
    uint64_t block_size, reported;
    bool to_staging;
    pthread_mutex_t report_mutex;
};

/* Needs block_checksums_free() even on failure. */
int block_checksums_init(struct block_checksums *checksums, const Pb__Transfer *transfer,
                         struct error *err);

/* Copies as host_copy_rows() does, and computes the checksums of the whole blocks in the rows. */
void block_checksums_copy_rows(const struct block_checksums *checksums,
                               const struct copy_kernel *kernel, const struct rows *rows,
                               uint8_t *staging);

/* Follows the copy of a chunk. Computes from the staging buffer the requested checksums that are
 * still missing. */
void block_checksums_complete(const struct block_checksums *checksums, uint64_t begin, uint64_t end,
                              const uint8_t *staging);

/* Appends the checksums before `done` that have not been reported yet, in the form of
 * Progress.checksums. Hold `report_mutex` until that message is sent, so that no later one
 * overtakes it. */
bool block_checksums_collect(struct block_checksums *checksums, uint64_t done, vec_u64 *out);

void block_checksums_free(struct block_checksums *checksums);
