/* The files behind one stream: those that a rank writes, or those that a node reads. The calls
 * block. Moves may run side by side; the other calls run alone. */
#pragma once

#include "common/format/shard_file.h"
#include "common/plan/load_plan.h"
#include "common/repo/frozen.h"
#include "common/repo/reader.h"

/* How a file of frozen tensors comes to storage. */
struct sharing {
    struct frozen_file file; /* the earlier one, and once the files are closed this one */
    enum {
        WRITE_AT_ONCE,
        WRITE_UNLESS_SHARED, /* which stream_files_share() finds out */
        WRITE_LATE,
        WRITE_NEVER,
    } plan;
    bool shared;
};

/* Borrows everything that it is given. */
struct stream_files {
    struct store *store;
    bool writing;
    bool in_memory; /* a snapshot gets its headers and checksums, but no files */
    const vec_segments *segments;
    uint64_t stream_size;
    bool *given; /* for each block, whether the copy takes its checksum; in a load, may be NULL */

    /* For writing. */
    struct upload **uploads; /* for each file; NULL unless it is being written */
    size_t file_count;
    const struct rank_files *rank_files;
    struct checkpoint_id tag;
    uint32_t rank;
    uint32_t *checksums; /* of each block of the stream, which is each file's blocks end to end */

    struct hash *block_hashes; /* likewise, for frozen files; NULL if none are taken */
    struct sharing *sharing;   /* for each file; NULL if none is shared */
    struct store *root;        /* a reference or NULL. Its `earlier_step` may have files to share */
    int64_t earlier_step;

    /* For reading. */
    struct reader reader;
};

/* These return false if memory runs out, and need stream_files_free() even then. */
bool stream_files_init_write(struct stream_files *files, struct store *store,
                             const struct rank_files *rank_files, struct checkpoint_id tag,
                             uint32_t rank);
bool stream_files_init_read(struct stream_files *files, struct store *store,
                            const struct checkpoint_index *checkpoint_index,
                            const struct load_plan *plan);

bool stream_files_has_frozen(const struct stream_files *files);

/* Both come before the opening, do not block, and return false if memory runs out. The first has
 * the frozen files hashed. After the second, the caller fills in `sharing`. */
bool stream_files_take_hashes(struct stream_files *files);
bool stream_files_allow_sharing(struct stream_files *files);

/* Once a frozen file has been moved with its hashes taken. Zero for any other. */
struct hash stream_files_hash(const struct stream_files *files, size_t file);

/* To write, the commit must have begun. */
int stream_files_open(struct stream_files *files, struct error *err);

/* Writes or reads whole blocks from `at` in the stream on, a file's last one aside. `data` has room
 * up to the next multiple of BULK_ALIGNMENT. A write first puts the file's header into `data`
 * where they overlap. */
int stream_files_move(struct stream_files *files, const struct segment *segment, uint64_t at,
                      uint8_t *data, size_t size, struct error *err);

/* Whether a move of this file now goes to or from storage. */
bool stream_files_reaches_storage(const struct stream_files *files, size_t file);

/* After all moves: shares the files that are the same as the earlier ones. Those that are then to
 * be written late need their moves again. */
int stream_files_share(struct stream_files *files, struct error *err);

/* Makes the written files durable, and puts them in place. */
int stream_files_close(struct stream_files *files, struct error *err);

/* Closes what is open, and removes the written files that are not in place yet. */
void stream_files_discard(struct stream_files *files);

/* Adds the names that the written files have once they are in place, for commit_cancel(). Does not
 * block. False if memory runs out. */
bool stream_files_add_names(const struct stream_files *files, struct intern *names);

/* The files are closed or discarded. */
void stream_files_free(struct stream_files *files);
