/* The files behind one stream: those that a rank writes, or those that a node reads. The calls
 * block. Moves may run side by side; the other calls run alone. */
#pragma once

#include "common/format/shard_file.h"
#include "common/plan/load_plan.h"
#include "common/storage/reader.h"
#include "common/storage/storage.h"

/* Borrows everything that it is given. */
struct stream_files {
    struct folder folder;
    bool writing;
    bool in_memory; /* a snapshot gets its headers and checksums, but no files */
    const vec_segments *segments;
    uint64_t stream_size;
    bool *given; /* for each block, whether the copy takes its checksum; in a load, may be NULL */

    /* For writing. */
    int *descriptors;
    size_t file_count;
    const struct rank_files *rank_files;
    struct checkpoint_id id;
    uint32_t rank;
    mode_t mode;
    uint32_t *checksums; /* of each block of the stream, which is each file's blocks end to end */

    /* For reading. */
    struct reader reader;
    /* If set, it takes the place of reader_read(). */
    int (*detour)(void *context, uint32_t file, uint64_t offset, uint8_t *data, size_t size,
                  struct error *err);
    void *detour_context;
};

/* These return false if memory runs out, and need stream_files_free() even then. */
bool stream_files_init_write(struct stream_files *files, struct folder folder,
                             const struct rank_files *rank_files, struct checkpoint_id id,
                             uint32_t rank, mode_t mode);
bool stream_files_init_read(struct stream_files *files, struct folder folder,
                            const struct catalogue *catalogue, const struct load_plan *plan);

int stream_files_open(struct stream_files *files, struct error *err);

/* Writes or reads whole blocks from `at` in the stream on, a file's last one aside. `data` has room
 * up to the next multiple of DIRECT_ALIGNMENT. A write first puts the file's header into `data`
 * where they overlap. */
int stream_files_move(struct stream_files *files, const struct segment *segment, uint64_t at,
                      uint8_t *data, size_t size, struct error *err);

/* Syncs what was written. */
int stream_files_close(struct stream_files *files, struct error *err);

/* Closes what is open, and removes written files that still have their unfinished names. */
void stream_files_discard(struct stream_files *files);

/* The files are closed or discarded. */
void stream_files_free(struct stream_files *files);
