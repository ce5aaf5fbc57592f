/* An export under way, shared by the files that plan, write and commit it. */
#pragma once

#include "common/export/export.h"
#include "common/repo/commit.h"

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
    struct upload *upload;
};

struct output {
    struct export *export;
    struct store *source;
    const struct checkpoint_index *checkpoint_index;
    struct checkpoint_id tag;

    struct layout offer;
    struct intern names;
    VEC(struct output_tensor) tensors; /* ordered by file and offset */
    VEC(struct output_file) files;
    VEC(struct upload *) extras; /* of the config and the files that are copied */

    struct buffer config; /* the config.json to write, if there is one */
    bool for_diffusers;   /* that library looks for other names of files */

    struct commit *commit;
    bool tagged;            /* the usual names of its files are taken at first */
    struct intern untagged; /* those of the usual names that it has taken */
};

/* In this order. Until the commit, files have temporary names. */
int output_plan(struct output *output, struct error *err);
int output_check_ranks_agree(const struct output *output, struct error *err);
int output_fit_model(struct output *output, struct error *err);
int output_begin(struct output *output, struct error *err);
int output_copy_extras(struct output *output, struct error *err);
int output_write(const struct output *output, struct error *err);
int output_commit(struct output *output, struct error *err);

int output_create_file(const struct output *output, size_t file, struct upload **out);

/* One of these two comes last, before output_free(). The second removes what has been written. */
void output_release(struct output *output);
void output_discard(struct output *output);
void output_free(struct output *output);

/* The files of tensors are numbered first, then the extras. */
static inline struct file_name output_temporary_name(const struct output *output, size_t file) {
    return upload_name(output->tag, 0, (uint32_t)file);
}
