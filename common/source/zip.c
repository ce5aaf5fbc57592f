#include "common/source/zip.h"

#include <zlib.h>

static void set_field(uint8_t *bytes, uint64_t number, size_t size) {
    memcpy(bytes, &number, size);
}

void zip_add(struct zip_writer *zip, const char *name, struct span bytes) {
    uint8_t entry[ZIP_ENTRY_SIZE] = {'P', 'K', 1, 2}, local[ZIP_LOCAL_SIZE] = {'P', 'K', 3, 4};
    set_field(entry + ZIP_ENTRY_CRC, crc32_z(0, bytes.data, bytes.size), 4);
    set_field(entry + ZIP_ENTRY_PACKED, bytes.size, 4);
    set_field(entry + ZIP_ENTRY_UNPACKED, bytes.size, 4);
    set_field(entry + ZIP_ENTRY_LENGTHS, strlen(zip->folder) + strlen(name), 2);
    set_field(entry + ZIP_ENTRY_LOCAL, zip->out->count - zip->start, 4);
    memcpy(local + ZIP_LOCAL_CRC, entry + ZIP_ENTRY_CRC, ZIP_LOCAL_SIZE - ZIP_LOCAL_CRC);
    buffer_add(&zip->directory, entry, sizeof entry);
    buffer_print(&zip->directory, "%s%s", zip->folder, name);
    buffer_add(zip->out, local, sizeof local);
    buffer_print(zip->out, "%s%s", zip->folder, name);
    buffer_add(zip->out, bytes.data, bytes.size);
    zip->count++;
}

void zip_finish(struct zip_writer *zip) {
    uint8_t end[ZIP_END_SIZE] = {'P', 'K', 5, 6};
    set_field(end + ZIP_END_COUNTS, zip->count, 2);
    set_field(end + ZIP_END_COUNTS + 2, zip->count, 2);
    set_field(end + ZIP_END_DIRECTORY_SIZE, zip->directory.count, 4);
    set_field(end + ZIP_END_DIRECTORY, zip->out->count - zip->start, 4);
    buffer_add(zip->out, zip->directory.at, zip->directory.count);
    buffer_add(zip->out, end, sizeof end);
    zip->out->failed |= zip->directory.failed;
    buffer_free(&zip->directory);
}
