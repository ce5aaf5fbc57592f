/* Making and freeing a snapshot's buffers, which own staging buffers. */
#pragma once

#include "common/repo/stream_files.h"
#include "daemon/core/member/snapshot.h"
#include "daemon/transfer/staging_pool.h"

/* Both functions take the staging buffer, which may be NULL, even if they return NULL for lack of
 * memory. snapshot_buffer_new() copies the record, and snapshot_buffer_of_stream() makes a record
 * from a rank's files. */
struct snapshot_buffer *snapshot_buffer_new(const Pb__SnapshotBuffer *record,
                                            struct staging_buffer *staging);
struct snapshot_buffer *snapshot_buffer_of_stream(const struct stream_files *files,
                                                  struct staging_buffer *staging);

int snapshot_buffer_of_manifest(struct staging_pool *pool, uint32_t world_size, struct span bytes,
                                struct snapshot_buffer **out, struct error *err);

struct snapshot_buffer *snapshot_buffer_ref(struct snapshot_buffer *buffer);
void snapshot_buffer_unref(struct snapshot_buffer *buffer);

/* Takes the reference. Returns false if the buffer is NULL or memory runs out. */
bool snapshot_add_buffer(struct snapshot *snapshot, struct snapshot_buffer *buffer);

void snapshot_release_buffers(struct snapshot *snapshot);
