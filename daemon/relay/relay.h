/* A relay lets several nodes share the reading of the ranges that they all need. They go through
 * the ranges a batch at a time: each node reads one slice of the batch from storage, and their CUDA
 * workers exchange the slices. At the first fault or timeout, a node reads the rest by itself. */
#pragma once

#include "common/plan/load_plan.h"
#include "common/repo/reader.h"
#include "daemon/core/file_ranges.h"
#include "proto/client.pb-c.h"

struct relay;

/* Appends the ranges that the plan reads. Returns false if memory runs out. */
bool relay_list_wanted(const struct load_plan *plan,
                       const struct checkpoint_index *checkpoint_index, vec_u64 *words);

/* Borrows the reader. Gives the caller the socket for the CUDA worker. */
int relay_new(const Pb__RelayRole *role, const Pb__GpuShards *gpu, const struct load_plan *plan,
              struct reader *reader, uint64_t timeout_ms, struct relay **out, int *socket,
              struct error *err);

/* For the relay's rank 0: appends a new NCCL id, or nothing if none can be made. Blocks. */
void relay_make_id(struct relay *relay, struct buffer *out);

/* Takes the NCCL id from the relay's rank 0. An empty id ends the relay. */
void relay_accept(struct relay *relay, struct span nccl_id);

/* As reader_read(), for all of the plan's blocks, each once. Calls must start in stream order. */
int relay_read(struct relay *relay, uint32_t file, uint64_t offset, uint8_t *data, size_t size,
               struct error *err);

/* Makes every call return soon. */
void relay_interrupt(struct relay *relay);

struct relay_totals {
    uint64_t taken; /* bytes taken out of batches */
    uint64_t read;  /* bytes read from storage into batches */
    uint64_t read_alone;
    struct error fault;
};

/* No call on the relay may be running. */
void relay_free(struct relay *relay, struct relay_totals *totals);
