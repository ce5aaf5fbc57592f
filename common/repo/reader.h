/* Reading a checkpoint's files and views of them, checked where there are checksums. All of it
 * blocks. */
#pragma once

#include <pthread.h>

#include "common/format/checkpoint_index.h"
#include "common/plan/view.h"

/* Memory for stored bytes on their way into a view. */
struct scratch {
    uint8_t *data;
    size_t size;
};

/* Borrows what it is given. Reads may run side by side; the other calls run alone. */
struct reader {
    struct store *store;
    const struct checkpoint_index *checkpoint_index;
    const vec_views *views;  /* numbered as files, after the checkpoint index's own */
    struct object **objects; /* for each file; NULL unless it is open */
    vec_u32 opened;

    pthread_mutex_t mutex;
    VEC(struct scratch) spare;
};

/* False if memory runs out. Needs reader_free() even then, which does nothing to a zeroed one. */
bool reader_init(struct reader *reader, struct store *store,
                 const struct checkpoint_index *checkpoint_index, const vec_views *views);

/* Opens a file, or those behind a view, unless that has been done, and checks its size. */
int reader_open(struct reader *reader, uint32_t file, struct error *err);

/* Reads whole blocks of an open file, its last one aside. `data` is aligned for bulk transfers
 * and has room up to the next multiple of that alignment. */
int reader_read(struct reader *reader, uint32_t file, uint64_t offset, uint8_t *data, size_t size,
                struct error *err);

/* Checks such blocks that have come another way, if their file has checksums. */
int reader_check(const struct reader *reader, uint32_t file, uint64_t offset, struct span data,
                 struct error *err);

/* As reader_read(), but leaves out of the check the blocks for which `unchecked` is set, unless
 * that is NULL. The caller must give their checksums to reader_compare(). */
int reader_read_but(struct reader *reader, uint32_t file, uint64_t offset, uint8_t *data,
                    size_t size, const bool *unchecked, struct error *err);
int reader_compare(const struct reader *reader, uint32_t file, uint64_t offset, uint32_t checksum,
                   struct error *err);

void reader_close(struct reader *reader);

/* The files are closed. */
void reader_free(struct reader *reader);

/* For those who keep their own objects. */
int checkpoint_open_file(struct store *store, const struct checkpoint_index *checkpoint_index,
                         uint32_t file, struct object **out, struct error *err);
int checkpoint_read(struct object *object, const struct checkpoint_index *checkpoint_index,
                    uint32_t file, uint64_t offset, uint8_t *data, size_t size, struct error *err);
