/* The checkpoint index says what a checkpoint holds and where. Every kind of checkpoint is read
 * into this one form. */
#pragma once

#include <stdatomic.h>

#include "common/store/store.h"
#include "common/tensor/layout.h"

/* Each save has a new id. `daemon` is the same for all saves that one run of a daemon coordinates.
 * The high half of `save` is the same within a job, and the low half counts the job's calls. */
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

static inline bool checkpoint_id_same_attempt(struct checkpoint_id a, struct checkpoint_id b) {
    return a.daemon == b.daemon && a.save >> 32 == b.save >> 32;
}

struct stored_file {
    char *name;
    uint64_t size;
    const uint32_t *checksums; /* one for each block; NULL in a foreign checkpoint */
};

struct place {
    uint32_t file;
    uint64_t offset; /* from the start of the file; for a value, its number among the values */
};

enum source_kind {
    SOURCE_NATIVE,
    /* The other kinds are foreign: dcpd did not write them. Whether their shards cover a tensor is
     * checked only when a load wants that tensor. */
    SOURCE_SAFETENSORS,
    SOURCE_TORCH_DCP,
    SOURCE_TORCH_SAVE,
};

static inline const char *source_name(enum source_kind kind) {
    return kind == SOURCE_NATIVE        ? "dcpd"
           : kind == SOURCE_SAFETENSORS ? "safetensors"
           : kind == SOURCE_TORCH_SAVE  ? "torch.save"
                                        : "torch.distributed.checkpoint";
}

/* In a torch DCP checkpoint, a shard's place is that of the torch.save() archive that holds it. */
struct archive {
    uint64_t
        size; /* 0 if the place is that of the shard's elements, which are in row-major order */
    uint32_t object; /* the tensor's number in the archive's pickle, or 0 for the top one */
};

/* An index is immutable once checkpoint_index_finish() has succeeded, and from then on any thread
 * may use it. */
struct checkpoint_index {
    atomic_uint references;
    struct checkpoint_id id;
    uint32_t version, world_size, block_size;
    uint64_t created_ms;

    struct layout layout;
    VEC(struct place) places; /* for each shard */
    VEC(struct stored_file) files;
    vec_u32 checksums;
    struct blobs values;

    enum source_kind kind;
    /* The shapes are inferred from shards, and would be too small if the last files were missing.
     */
    bool shapes_inferred;
    uint64_t scale_block[2];      /* the rows and columns under one scale, if config.json says */
    VEC(struct archive) archives; /* for each shard */
    /* May be NULL. Finds the offset of a shard's first element, and its strides. Blocks. */
    int (*locate)(const struct checkpoint_index *checkpoint_index, struct store *store,
                  uint32_t shard, uint64_t *offset, uint64_t *strides, struct error *err);

    /* checkpoint_index_finish() derives the remaining fields. */
    struct leaf_index index;
    struct blobs names; /* each leaf's dotted name */
    uint32_t *by_name;
};

struct checkpoint_index *checkpoint_index_new(void);
struct checkpoint_index *checkpoint_index_ref(struct checkpoint_index *checkpoint_index);
void checkpoint_index_unref(struct checkpoint_index *checkpoint_index);

/* The readers of foreign checkpoints use these. A file's name must pass is_plain_name(). */
int checkpoint_index_add_file(struct checkpoint_index *checkpoint_index, struct span name,
                              uint64_t size, struct error *err);
int checkpoint_index_add_shard(struct checkpoint_index *checkpoint_index, uint32_t leaf,
                               struct box box, struct place place, struct error *err);

/* Builds the look-up tables, and checks that the leaves form a tree and that every shard lies
 * inside its file. In a native checkpoint, it also checks that every element is stored once. */
int checkpoint_index_finish(struct checkpoint_index *checkpoint_index, struct error *err);

/* Returns the leaf with this dotted name, or NO_INDEX if there is none or more than one. */
uint32_t checkpoint_index_find_name(const struct checkpoint_index *checkpoint_index,
                                    struct span name);

/* Returns the leaf with this key path, or else the one with the same dotted name, or else the one
 * with that name less its wrappers' levels. Returns NO_INDEX if there is none. */
uint32_t checkpoint_index_find(const struct checkpoint_index *checkpoint_index, struct span path);

/* Appends the leaves whose dotted name is `key`, or starts with `key` and a dot. */
bool checkpoint_index_select(const struct checkpoint_index *checkpoint_index, struct span key,
                             vec_u32 *leaves);

struct span checkpoint_index_value(const struct checkpoint_index *checkpoint_index, uint32_t leaf);

/* Says what a range of a file holds: "tensor 'a'", "tensors 'a', 'b' and 3 more" or "its
 * header". */
struct shown checkpoint_index_show_range(const struct checkpoint_index *checkpoint_index,
                                         uint32_t file, uint64_t begin, uint64_t end);
