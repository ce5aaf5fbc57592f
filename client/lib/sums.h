/* The checksums that a transfer takes while it copies, which spares the daemon from reading those
 * blocks again: in a save whichever come free, and in a load those that it is asked for. */
#pragma once

#include <pthread.h>

#include "common/copy/host.h"
#include "proto/client.pb-c.h"

struct sums {
    struct block_sum *blocks; /* NULL if it takes none */
    uint64_t block_size, told;
    bool to_staging;
    pthread_mutex_t telling;
};

/* Needs sums_free() even on failure. */
int sums_init(struct sums *sums, const Pb__Transfer *transfer, struct error *err);

/* As host_copy_rows(). */
void sums_copy_rows(const struct sums *sums, const struct copy_kernel *kernel,
                    const struct rows *rows, uint8_t *staging);

/* After a chunk's copy: takes from the staging buffer those that were asked for and are still
 * missing. */
void sums_complete(const struct sums *sums, uint64_t begin, uint64_t end, const uint8_t *staging);

/* Appends those before `done` that are yet to be told, as a Progress has them. Hold `telling` until
 * that is sent, so that no later one overtakes it. */
bool sums_collect(struct sums *sums, uint64_t done, vec_u64 *out);

void sums_free(struct sums *sums);
