/* One archive of torch.save() within a file: an uncompressed zip of a pickle and the bytes of its
 * tensors. All of it blocks. */
#pragma once

#include "common/source/pickle.h"
#include "common/store/store.h"

struct torch_file {
    struct object *object;
    uint64_t start, size;
    struct buffer directory, pickled;
    struct pickle pickle;
};

struct torch_tensor {
    unsigned dtype, dims;
    uint64_t shape[MAX_DIMS], strides[MAX_DIMS];
    uint64_t offset; /* of its first element, from the start of the file */
};

/* Needs torch_file_close() even on failure. */
int torch_file_open(struct torch_file *file, struct store *store, const char *name, uint64_t start,
                    uint64_t size, struct error *err);
void torch_file_close(struct torch_file *file);

/* Appends the whole archive. */
int torch_file_read(const struct torch_file *file, struct buffer *out, struct error *err);

/* Whether the object is a tensor whose elements are just its stored bytes. */
bool torch_file_is_tensor(const struct torch_file *file, uint32_t object);

/* Fails unless the elements lie in the archive, and none overlaps another. */
int torch_file_tensor(const struct torch_file *file, uint32_t object, struct torch_tensor *tensor,
                      struct error *err);

/* The dtype that a global such as torch.float32 or torch.FloatStorage stands for, or 0. */
unsigned torch_dtype(const struct pickle *pickle, uint32_t global);
