/* The bytes of a part: its staging buffers, the ports that copy on one side of them and the pumps
 * on the other. */
#pragma once

#include "daemon/member/part.h"

/* Gives the part zeroed streams, each with a lease. False if memory runs out. */
bool streams_allocate(struct part *part, size_t count);

/* The streams' files, the leases' wishes and the calls' pieces are set: asks for staging buffers,
 * and opens the files unless they are to be written to storage. */
void streams_start(struct part *part, uint64_t block_size);

/* For those, once their commit has begun. */
void streams_open_files(struct part *part);

/* Starts the copies that may start, passes progress between ports and pumps, and gives back the
 * staging buffers that are done with. */
void streams_advance(struct part *part);

/* Stops everything. Returns whether it has all come to rest. */
bool streams_stop(struct part *part);

/* Has the rank copy between its host shards and the lease's staging buffer. */
void streams_open_host(struct call *call, const struct lease *lease, Pb__Transfer *transfer);

/* Offers the call's GPU shards to the CUDA worker, once, with this transfer. Returns whether the
 * rank may start to copy: it has been told the answer, or has offered none. `lease` may be NULL. */
bool streams_offer_to_gpu_worker(struct call *call, const struct lease *lease,
                                 Pb__Transfer transfer);

/* What the call's stream is copied by, for either of its copiers. */
Pb__Transfer streams_transfer_of(const struct call *call);

bool call_is_copied(const struct call *call);
bool streams_copied(const struct part *part);
bool streams_done(const struct part *part);

/* Tells rank 0, if it is on this node, how much of the streams has been copied. */
void streams_tell_progress(const struct part *part);

/* The rank that is holding the streams up, or NULL. */
const char *streams_blame_rank(const struct part *part, struct shown *scratch);

void streams_free(struct part *part);
