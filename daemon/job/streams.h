/* A round's streams: their staging buffers, the copy sessions that fill or empty them on the ranks'
 * side, and the pipelines on the side of storage. */
#pragma once

#include "daemon/job/round.h"

/* Gives the round zeroed streams, each with an allocation. Returns false if memory runs out. */
bool streams_allocate(struct round *round, size_t count);

/* Requests the staging buffers, and opens the files unless they are to be written to storage. The
 * caller has set the streams' files, the sizes of their allocations and the calls' pieces. */
void streams_start(struct round *round, uint64_t block_size);

/* Opens the files of a save to storage, once its commit has begun. */
void streams_open_files(struct round *round);

/* Starts the copies that may start, passes progress between copy sessions and pipelines, and
 * releases the staging buffers that are no longer needed. */
void streams_advance(struct round *round);

/* Stops everything. Returns whether all of it has stopped. */
bool streams_stop(struct round *round);

/* Has the rank copy between its host shards and the allocation. In a load it takes the checksums
 * that `checks` lists. */
void streams_open_host(struct call *call, const struct allocation *allocation,
                       Pb__Transfer *transfer, struct rank_checks *checks);

/* Offers the call's GPU shards to the CUDA worker, once, with this transfer. Returns whether the
 * rank may start to copy: it has been told the worker's answer, or has no shards for the worker.
 * `allocation` may be NULL. */
bool streams_offer_to_gpu_worker(struct call *call, const struct allocation *allocation,
                                 Pb__Transfer transfer);

/* The transfer that copies the call's stream, for the rank or for the CUDA worker. */
Pb__Transfer streams_transfer_of(const struct call *call);

bool call_is_copied(const struct call *call);
bool streams_copied(const struct round *round);

/* Whether the streams have been copied, and also written or read. */
bool streams_done(const struct round *round);

/* Tells rank 0, if it is on this node, how far each of the job's loads is. */
void streams_tell_progress(const struct job *job);

/* Names the copy that the streams are waiting for. Empty if they wait for none. */
struct shown streams_slowest_copy(const struct round *round);

void streams_free(struct round *round);
