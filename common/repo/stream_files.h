/* The files behind one stream: those that a rank writes, or those that a node reads. The functions
 * block. Calls of stream_files_move() may run concurrently, but any other call must run alone. */
#pragma once

#include "common/format/shard_file.h"
#include "common/plan/load_plan.h"
#include "common/repo/frozen.h"
#include "common/repo/reader.h"

/* How a file of frozen tensors gets to storage. */
struct sharing {
    struct frozen_file file; /* the earlier step's file; after stream_files_close(), this step's */
    enum {
        WRITE_AT_ONCE,
        WRITE_UNLESS_SHARED, /* stream_files_share() decides */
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
    bool *given; /* for each block, whether the copy computes its checksum; may be NULL in a load */

    /* For writing. */
    struct upload **uploads; /* for each file; NULL unless it is being written */
    size_t file_count;
    const struct rank_files *rank_files;
    struct checkpoint_id tag;
    uint32_t rank;
    uint32_t *checksums; /* for each block of the stream, which is the files' blocks end to end */

    struct hash *block_hashes; /* for each block of a frozen file; NULL if none are hashed */
    struct sharing *sharing;   /* for each file; NULL if none is shared */
    struct store *root;        /* a reference or NULL; its `earlier_step` may have files to share */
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

/* Call these before stream_files_open(). They do not block, and return false if memory runs out.
 * stream_files_take_hashes() has the frozen files hashed. After stream_files_allow_sharing(), the
 * caller fills in `sharing`. */
bool stream_files_take_hashes(struct stream_files *files);
bool stream_files_allow_sharing(struct stream_files *files);

/* Returns the hash of a frozen file that has been moved and hashed, or zero for any other file. */
struct hash stream_files_hash(const struct stream_files *files, size_t file);

/* For writing, the commit must have begun. */
int stream_files_open(struct stream_files *files, struct error *err);

/* Writes or reads whole blocks, starting at offset `at` of the stream. Only a file's last block may
 * be short. `data` has room up to the next multiple of BULK_ALIGNMENT. A write first copies the
 * file's header into `data` where the two overlap. */
int stream_files_move(struct stream_files *files, const struct segment *segment, uint64_t at,
                      uint8_t *data, size_t size, struct error *err);

/* Whether a move of this file now goes to or from storage. */
bool stream_files_reaches_storage(const struct stream_files *files, size_t file);

/* Follows all moves. Shares the files that equal their earlier counterparts. A file whose plan
 * becomes WRITE_LATE must then be moved again. */
int stream_files_share(struct stream_files *files, struct error *err);

/* Makes the written files durable, and puts them in place. */
int stream_files_close(struct stream_files *files, struct error *err);

/* Closes what is open, and removes the written files that are not in place yet. */
void stream_files_discard(struct stream_files *files);

/* Adds the names that the written files have once they are in place, for commit_cancel(). Does not
 * block. Returns false if memory runs out. */
bool stream_files_add_names(const struct stream_files *files, struct intern *names);

/* The files must have been closed or discarded. */
void stream_files_free(struct stream_files *files);
