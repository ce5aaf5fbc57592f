/* Reads one archive of torch.save() within a file. It is a pickle and the bytes of its tensors, in
 * an uncompressed zip or, before PyTorch 1.6, one after the other. The functions block. */
#pragma once

#include "common/base/intern.h"
#include "common/source/pickle.h"
#include "common/store/store.h"

#define TO_THE_END UINT64_MAX
#define TORCH_FILE_START ((size_t)32) /* the bytes by which such a file is recognized */

struct record {
    uint64_t offset, size; /* within the archive */
};

struct torch_file {
    struct object *object;
    uint64_t start, size;
    bool is_legacy;
    struct intern names;        /* of the records, without the archive's own folder */
    VEC(struct record) records; /* in a zip, each offset is that of the record's header */
    struct buffer pickled;
    struct pickle pickle;
};

struct torch_tensor {
    unsigned dtype, dims;
    uint64_t shape[MAX_DIMS], strides[MAX_DIMS];
    uint64_t offset; /* of its first element, from the start of the file */
};

/* Whether a file that starts with these bytes is one of torch.save(). */
bool torch_file_begins(struct span start);

/* `size` may be TO_THE_END. Needs torch_file_close() even on failure. */
int torch_file_open(struct torch_file *file, struct store *store, const char *name, uint64_t start,
                    uint64_t size, struct error *err);
void torch_file_close(struct torch_file *file);

/* Appends a range of the archive. */
int torch_file_read(const struct torch_file *file, struct record range, struct buffer *out,
                    struct error *err);

/* Finds the bytes of the storage with this key. */
int torch_file_storage(const struct torch_file *file, struct span key, struct record *record,
                       struct error *err);

/* Returns the key of a storage, which is a persistent object. */
struct span torch_storage_key(const struct pickle *pickle, uint32_t storage);

/* Whether the object is a plain tensor: its elements are its stored bytes, and no two of them
 * overlap. */
bool torch_file_is_tensor(const struct torch_file *file, uint32_t object);

/* Returns the tensor that a tensor subclass wraps if there is exactly one, or else the object
 * itself. */
uint32_t torch_file_unwrap(const struct torch_file *file, uint32_t object);

/* Describes a plain tensor. Fails for any other object, or if the elements lie outside the
 * archive. */
int torch_file_tensor(const struct torch_file *file, uint32_t object, struct torch_tensor *tensor,
                      struct error *err);

/* Returns the dtype that a global such as torch.float32 or torch.FloatStorage stands for, or 0. */
unsigned torch_dtype(const struct pickle *pickle, uint32_t global);
