/* Zip archives without compression, as torch.save() makes them. */
#pragma once

#include "common/base/vec.h"

/* The sizes of a zip's records, and the places of their fields. */
enum {
    ZIP_END_SIZE = 22,
    ZIP_END_COUNTS = 8, /* of the entries on this disk, and of all */
    ZIP_END_DIRECTORY_SIZE = 12,
    ZIP_END_DIRECTORY = 16,
    ZIP_LOCATOR_SIZE = 20,
    ZIP_END64_SIZE = 56,
    ZIP_END64_DIRECTORY_SIZE = 40,
    ZIP_END64_DIRECTORY = 48,
    ZIP_ENTRY_SIZE = 46,
    ZIP_ENTRY_METHOD = 10,
    ZIP_ENTRY_CRC = 16,
    ZIP_ENTRY_PACKED = 20,
    ZIP_ENTRY_UNPACKED = 24,
    ZIP_ENTRY_LENGTHS = 28, /* of the name, the extra fields and the comment */
    ZIP_ENTRY_LOCAL = 42,
    ZIP_LOCAL_SIZE = 30,
    ZIP_LOCAL_CRC = 14,
    ZIP_LOCAL_LENGTHS = 26,
};

/* Appends an archive of less than 4 GiB to `out`, which it marks as failed if memory runs out. */
struct zip_writer {
    struct buffer *out;
    size_t start;       /* of the archive in `out` */
    const char *folder; /* that all names start with */
    struct buffer directory;
    uint32_t count;
};

void zip_add(struct zip_writer *zip, const char *name, struct span bytes);

/* Writes the directory, and frees what the writer holds. */
void zip_finish(struct zip_writer *zip);
