/* What one node holds of a snapshot. References are counted on the loop's thread; any thread may
 * read a buffer that it has been given a reference to. */
#pragma once

#include "common/tensor/piece.h"
#include "daemon/core/inventory.h"

/* One rank's files, end to end and each starting on a block. The manifest has a buffer too, whose
 * rank is the world size. */
struct snapshot_buffer {
    unsigned references;
    Pb__SnapshotBuffer *record;
    uint64_t size; /* of its files, each rounded up to a block */
    struct staging_buffer
        *staging; /* the memory, which the core never touches; NULL if size is 0 */
};

/* The size of a buffer with these files, or UINT64_MAX if the record is malformed. */
uint64_t snapshot_buffer_size_of(const Pb__SnapshotBuffer *record);

/* Finds where the file in this slot starts. Returns false if there is no such file. */
bool snapshot_buffer_find_file(const Pb__SnapshotBuffer *record, uint32_t slot, uint64_t *offset,
                               uint64_t *size);

/* Finds where `other` has a file with the same hash as the record's `file`th. Returns false if it
 * has none. */
bool snapshot_buffer_find_same_file(const Pb__SnapshotBuffer *record, size_t file,
                                    const Pb__SnapshotBuffer *other, uint64_t *offset);

/* Verifies the checksums of whole blocks, from `offset` on, of the buffer that starts at `data`. */
bool snapshot_buffer_is_intact(const Pb__SnapshotBuffer *record, const uint8_t *data,
                               uint64_t offset, uint64_t size);

typedef VEC(struct snapshot_buffer *) vec_snapshot_buffers;

struct snapshot {
    struct step_id step;
    uint32_t world_size;
    vec_snapshot_buffers buffers;
    struct lineage lineage; /* meaningful if it has the manifest */
    bool pending;           /* its round has not ended */
    bool inherited;         /* from an earlier job */
    bool durable;
    bool evictable;         /* it may be dropped when memory is short */
    size_t stored, records; /* how many buffers and records the fd store has been given */
    TAILQ_ENTRY(snapshot) link;
};

struct snapshot_buffer *snapshot_find_buffer(const struct snapshot *snapshot, uint32_t rank);

static inline bool snapshot_has_manifest(const struct snapshot *snapshot) {
    return snapshot_find_buffer(snapshot, snapshot->world_size);
}

/* Which buffers a description has. By default it has those that are no replicas. */
struct selection {
    bool brief;            /* all buffers, without their files and checksums */
    bool replicas;         /* all buffers */
    const uint32_t *ranks; /* the buffers of these ranks */
    size_t count;
};

/* The caller frees the result with message_free(). Returns NULL if memory runs out. */
Pb__HeldSnapshot *snapshot_describe(const struct snapshot *snapshot, struct selection selection);
