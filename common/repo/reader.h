/* Reads a checkpoint's files and views of them, and verifies the checksums if there are any. The
 * functions block. */
#pragma once

#include <pthread.h>

#include "common/format/checkpoint_index.h"
#include "common/plan/view.h"

/* Memory for stored bytes on their way into a view. */
struct scratch {
    uint8_t *data;
    size_t size;
};

/* A reader borrows what it is given. Reads may run concurrently, but any other call must run
 * alone. */
struct reader {
    struct store *store;
    const struct checkpoint_index *checkpoint_index;
    const vec_views *views;  /* numbered as files, after the checkpoint index's own */
    struct object **objects; /* for each file; NULL unless it is open */
    vec_u32 opened;

    pthread_mutex_t mutex;
    VEC(struct scratch) spare;
};

/* Returns false if memory runs out, and needs reader_free() even then. reader_free() also accepts a
 * zeroed reader. */
bool reader_init(struct reader *reader, struct store *store,
                 const struct checkpoint_index *checkpoint_index, const vec_views *views);

/* Opens a file, or the files behind a view, and checks the size. Does nothing if the file is open
 * already. */
int reader_open(struct reader *reader, uint32_t file, struct error *err);

/* Reads whole blocks of an open file; only the file's last block may be short. `data` is aligned
 * for bulk transfers, and has room up to the next multiple of that alignment. */
int reader_read(struct reader *reader, uint32_t file, uint64_t offset, uint8_t *data, size_t size,
                struct error *err);

/* Verifies blocks that were not read through this reader, if their file has checksums. */
int reader_check(const struct reader *reader, uint32_t file, uint64_t offset, struct span data,
                 struct error *err);

/* Like reader_read(), but does not verify the blocks for which `unchecked` is set. `unchecked` may
 * be NULL. The caller must pass the checksums of those blocks to reader_compare(). */
int reader_read_but(struct reader *reader, uint32_t file, uint64_t offset, uint8_t *data,
                    size_t size, const bool *unchecked, struct error *err);
int reader_compare(const struct reader *reader, uint32_t file, uint64_t offset, uint32_t checksum,
                   struct error *err);

void reader_close(struct reader *reader);

/* Call reader_close() first. */
void reader_free(struct reader *reader);

/* These two functions are for callers that keep their own objects, without a reader. */
int checkpoint_open_file(struct store *store, const struct checkpoint_index *checkpoint_index,
                         uint32_t file, struct object **out, struct error *err);
int checkpoint_read(struct object *object, const struct checkpoint_index *checkpoint_index,
                    uint32_t file, uint64_t offset, uint8_t *data, size_t size, struct error *err);
