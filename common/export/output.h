/* An export under way, shared by the files that plan, write and commit it. */
#pragma once

#include "common/export/export.h"
#include "common/format/shard_file.h"

struct output_tensor {
    uint32_t leaf;   /* in the offer */
    uint32_t name;   /* among the names */
    uint32_t index;  /* that its file has in its name */
    uint64_t offset; /* from the start of that */
};

struct output_file {
    uint32_t index;
    size_t first, count; /* of the tensors */
    struct buffer header;
    uint64_t size;
};

struct output {
    struct export *export;
    const struct folder *source;
    const struct catalogue *catalogue;
    struct checkpoint_id id;
    mode_t mode;

    struct layout offer;
    struct intern names;
    VEC(struct output_tensor) tensors; /* ordered by file and offset */
    VEC(struct output_file) files;
    struct blobs extras; /* the names of the files that are copied, each with its NUL */
};

/* In this order. Until the commit, files have unfinished names. */
int output_plan(struct output *output, struct error *err);
int output_copy_extras(struct output *output, struct error *err);
int output_write(const struct output *output, struct error *err);
int output_commit(const struct output *output, uint64_t lock_wait_ms, struct error *err);

/* Removes what still has an unfinished name. */
void output_discard(const struct output *output);
void output_free(struct output *output);

/* The files of tensors are numbered first, then the extras, then the index. */
static inline struct file_name output_unfinished(const struct output *output, size_t file) {
    return unfinished_name(output->id, 0, (uint32_t)file);
}
