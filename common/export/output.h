/* The state of a running export, shared by the files that plan, write and commit it. */
#pragma once

#include "common/export/export.h"
#include "common/repo/commit.h"

struct output_tensor {
    uint32_t leaf;   /* in output.offer */
    uint32_t name;   /* in output.names */
    uint32_t index;  /* the number in its file's name */
    uint64_t offset; /* from the start of its file */
};

struct output_file {
    uint32_t index;
    size_t first, count; /* a range of output.tensors */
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
    bool for_diffusers;   /* diffusers looks for other file names than transformers */

    struct commit *commit;
    bool tagged;            /* the usual file names were taken, so the files have a tag at first */
    struct intern untagged; /* the usual file names that this export has taken */
};

/* Call these in this order. Until the commit, files have temporary names. */
int output_plan(struct output *output, struct error *err);
int output_check_ranks_agree(const struct output *output, struct error *err);
int output_fit_model(struct output *output, struct error *err);
int output_begin(struct output *output, struct error *err);
int output_copy_extras(struct output *output, struct error *err);
int output_write(const struct output *output, struct error *err);
int output_commit(struct output *output, struct error *err);

int output_create_file(const struct output *output, size_t file, struct upload **out);

/* Call one of these two last, before output_free(). output_discard() also removes what has been
 * written. */
void output_release(struct output *output);
void output_discard(struct output *output);
void output_free(struct output *output);

/* The files of tensors are numbered first, then the extras. */
static inline struct file_name output_temporary_name(const struct output *output, size_t file) {
    return upload_name(output->tag, 0, (uint32_t)file);
}
