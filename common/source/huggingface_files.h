/* Chooses the files of a Hugging Face folder that make up its checkpoint. */
#pragma once

#include "common/base/intern.h"
#include "common/source/json.h"

struct hf_files {
    struct intern names; /* each with its NUL */
    char *index_name;    /* NULL without an index */
    json_t *weight_map;
};

/* `file` is as for source_open(). The zeroed `files` needs hf_files_free() even on failure.
 * Blocks. */
int hf_files_choose(struct hf_files *files, struct store *store, const char *file,
                    struct error *err);
/* Whether PyTorch's HuggingFaceStorageWriter gives such a name to one rank's file. */
bool hf_is_rank_file(const char *name);

void hf_files_free(struct hf_files *files);

static inline size_t hf_file_count(const struct hf_files *files) {
    return blobs_count(&files->names.keys);
}

static inline const char *hf_file_name(const struct hf_files *files, size_t file) {
    return (const char *)blobs_get(&files->names.keys, file).data;
}
