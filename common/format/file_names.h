/* The names of the files in a checkpoint's folder. A save's files have its tag in their names, and
 * no two saves have the same tag, so no save ever writes a name that another needs. */
#pragma once

#include "common/format/checkpoint_index.h"

/* A tag has the form of a checkpoint's id. An ordinary save takes that id for its tag. A snapshot
 * can be flushed more than once, so each flush takes a new tag. */

struct file_name {
    char text[128];
};

/* The 32 hexadecimal digits that stand for a tag or an id in a name. */
struct tag_text {
    char text[33];
};

struct tag_text tag_text(struct checkpoint_id tag);

/* Reads the tag that ends `ending_size` characters before the end of the name. */
struct checkpoint_id tag_before_ending(const char *name, size_t ending_size);

/* Returns the name of file number `index` among a rank's `count` files. */
struct file_name shard_name(struct checkpoint_id tag, uint32_t rank, uint32_t slot, uint32_t index,
                            uint32_t count);

/* Returns the temporary name of a file, which other programs' readers ignore. */
struct file_name upload_name(struct checkpoint_id tag, uint32_t rank, uint32_t slot);

/* The kinds of temporary names. */
enum unfinished_kind {
    UNFINISHED_NOT,
    UNFINISHED_FILE,
    UNFINISHED_MANIFEST,
    UNFINISHED_LEASED_MANIFEST, /* of a save that holds its root's lease */
    UNFINISHED_MARKER,
    UNFINISHED_GUARD,
};

struct file_name unfinished_name(struct checkpoint_id tag, enum unfinished_kind kind);

/* Sets *tag unless the kind is UNFINISHED_NOT. */
enum unfinished_kind unfinished_name_read(const char *name, struct checkpoint_id *tag);

enum shard_name_kind {
    SHARD_NAME_NOT,
    SHARD_NAME_OURS,
    SHARD_NAME_UNTAGGED, /* as dcpd 0.3 and PyTorch's writer both name their files */
};

/* Sets *tag, to zero where the name has none. */
enum shard_name_kind shard_name_read(const char *name, struct checkpoint_id *tag);

/* Returns a file's name in the manifest of a snapshot. */
struct file_name memory_name(uint32_t rank, uint32_t slot);
bool memory_name_read(const char *name, uint32_t *rank, uint32_t *slot);
