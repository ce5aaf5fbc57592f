/* What a checkpoint holds and where: the one form that every source of a load is read into. */
#pragma once

#include <stdatomic.h>

#include "common/state/layout.h"

/* New for each save. `daemon` is the same for all saves that one run of a daemon coordinates. */
struct checkpoint_id {
    uint64_t daemon, save;
};

static inline struct span checkpoint_id_span(const struct checkpoint_id *id) {
    return (struct span){(const uint8_t *)id, sizeof *id};
}

static inline bool checkpoint_id_read(struct checkpoint_id *id, struct span bytes) {
    if (bytes.size == sizeof *id)
        memcpy(id, bytes.data, sizeof *id);
    return bytes.size == sizeof *id;
}

static inline bool checkpoint_id_equal(struct checkpoint_id a, struct checkpoint_id b) {
    return a.daemon == b.daemon && a.save == b.save;
}

struct stored_file {
    char *name;
    uint64_t size;
    const uint32_t *checksums; /* one for each block */
};

struct place {
    uint32_t file;
    uint64_t offset; /* from the start of the file; for a value, its number among the values */
};

/* Immutable once catalogue_finish() has passed, and from then on usable from any thread. */
struct catalogue {
    atomic_uint references;
    struct checkpoint_id id;
    uint32_t version, world_size, block_size;
    uint64_t created_ms;

    struct layout layout;
    struct place *places; /* for each shard */
    struct stored_file *files;
    size_t file_count;
    vec_u32 checksums;
    struct blobs values;

    /* Derived by catalogue_finish(). */
    struct leaf_index index;
    struct blobs names; /* each leaf's dotted name */
    uint32_t *by_name;
};

struct catalogue *catalogue_new(void);
struct catalogue *catalogue_ref(struct catalogue *catalogue);
void catalogue_unref(struct catalogue *catalogue);

/* Builds the indexes, and checks that the leaves form a tree and that every element of every
 * tensor is stored once, inside its file. */
int catalogue_finish(struct catalogue *catalogue, struct error *err);

/* The leaf with this key path, or else the only one with the same dotted name, or NO_INDEX. */
uint32_t catalogue_find(const struct catalogue *catalogue, struct span path);

/* Appends the leaves whose dotted name is `key` or goes on from it with a dot. */
bool catalogue_select(const struct catalogue *catalogue, struct span key, vec_u32 *leaves);

struct span catalogue_value(const struct catalogue *catalogue, uint32_t leaf);

/* "tensor 'a'", "tensors 'a', 'b' and 3 more" or "its header": what a stretch of a file holds. */
struct shown catalogue_show_range(const struct catalogue *catalogue, uint32_t file, uint64_t begin,
                                  uint64_t end);
