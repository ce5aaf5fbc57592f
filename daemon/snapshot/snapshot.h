/* What this node holds of a snapshot. References are counted on the loop's thread; any thread may
 * read a piece that is kept for it. */
#pragma once

#include "common/tensor/piece.h"
#include "daemon/io/images.h"
#include "daemon/snapshot/survey.h"

struct piece {
    unsigned references;
    Pb__Piece *record;
    uint64_t size;                  /* of its files, each rounded up to a block */
    struct staging_buffer *staging; /* NULL if that is 0 */
};

/* The size that a piece of these files has, or UINT64_MAX if the record is malformed. */
uint64_t piece_size_of(const Pb__Piece *record);

/* Copies the record. Takes the staging buffer, even when it gives NULL for lack of memory. */
struct piece *piece_new(const Pb__Piece *record, struct staging_buffer *staging);

/* A manifest's. */
int piece_from_bytes(struct staging_pool *staging_pool, uint32_t rank, struct span bytes,
                     struct piece **out, struct error *err);
struct piece *piece_ref(struct piece *piece);
void piece_unref(struct piece *piece);

/* Where the file in this slot starts. False if there is none. */
bool piece_find_file(const Pb__Piece *record, uint32_t slot, uint64_t *offset, uint64_t *size);

/* Where `other` has a file with the hash of the record's `file`th. False if it has none. */
bool piece_find_twin(const Pb__Piece *record, size_t file, const Pb__Piece *other,
                     uint64_t *offset);

/* Checks whole blocks, from `offset` on, of the bytes that start at `data`. */
bool piece_is_sound(const Pb__Piece *record, const uint8_t *data, uint64_t offset, uint64_t size);

typedef VEC(struct piece *) vec_pieces;

struct snapshot {
    struct step_id step;
    uint32_t world_size;
    vec_pieces pieces;
    struct label label; /* if it has the manifest */
    bool pending;       /* its round has not ended */
    bool inherited;     /* from an earlier job */
    bool durable;
    bool spare;             /* it may go when room is short */
    size_t stored, records; /* how many pieces and records the descriptor store has been given */
    TAILQ_ENTRY(snapshot) link;
};

struct piece *snapshot_piece(const struct snapshot *snapshot, uint32_t rank);

static inline bool snapshot_has_manifest(const struct snapshot *snapshot) {
    return snapshot_piece(snapshot, snapshot->world_size);
}

/* Which pieces a description has, and how much of them. */
struct selection {
    bool brief;            /* all, without files and checksums */
    bool replicas;         /* all */
    const uint32_t *ranks; /* these, or without any those that are no replicas */
    size_t count;
};

/* Release it with message_free(). NULL if memory runs out. */
Pb__Holding *snapshot_describe(const struct snapshot *snapshot, struct selection selection);

/* Lets go of its pieces. */
void snapshot_empty(struct snapshot *snapshot);
