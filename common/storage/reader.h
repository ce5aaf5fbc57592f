/* Reading a checkpoint: its manifest, then checked blocks of its files. All of it blocks. */
#pragma once

#include "common/format/catalogue.h"
#include "common/storage/storage.h"

/* Enough to tell that a manifest is one that has been parsed before. */
struct manifest_stamp {
    struct checkpoint_id id;
    struct file_status status;
};

/* -ENOENT if the folder holds no checkpoint. */
int checkpoint_stamp(const struct folder *folder, struct manifest_stamp *stamp, struct error *err);

/* On success the caller owns a reference to *out. */
int checkpoint_open(const struct folder *folder, struct catalogue **out, struct error *err);

/* Opens one of the catalogue's files and checks its size. Returns the descriptor. */
int checkpoint_open_file(const struct folder *folder, const struct catalogue *catalogue,
                         uint32_t file, struct error *err);

/* Reads whole blocks, the file's last one aside, and checks them. `data` is aligned for direct
 * transfers and has room up to the next multiple of that alignment. */
int checkpoint_read(const struct folder *folder, const struct catalogue *catalogue, uint32_t file,
                    int descriptor, uint64_t offset, uint8_t *data, size_t size, struct error *err);

/* Whether dcpd wrote this safetensors file. */
bool checkpoint_has_mark(const struct folder *folder, const char *name);
