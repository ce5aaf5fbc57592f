/* Which of a folder's files make up its checkpoint. */
#pragma once

#include "common/base/intern.h"
#include "common/source/json.h"

struct hub_files {
    struct intern names; /* each with its NUL */
    char *index_name;    /* NULL without an index */
    json_t *weight_map;
};

/* `file` is as for source_open(). The zeroed `files` needs hub_files_free() even on failure.
 * Blocks. */
int hub_files_choose(struct hub_files *files, struct store *store, const char *file,
                     struct error *err);
void hub_files_free(struct hub_files *files);

static inline size_t hub_file_count(const struct hub_files *files) {
    return blobs_count(&files->names.keys);
}

static inline const char *hub_file_name(const struct hub_files *files, size_t file) {
    return (const char *)blobs_get(&files->names.keys, file).data;
}
