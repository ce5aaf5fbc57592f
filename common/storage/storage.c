#include "common/storage/storage.h"

#include <errno.h>

int storage_read(const struct storage *storage, int file, void *data, size_t size, size_t least,
                 uint64_t offset) {
    for (size_t done = 0; done < least;) {
        ssize_t got = storage->read(file, (uint8_t *)data + done, size - done, offset + done);
        if (got == -EINTR)
            continue;
        if (got <= 0)
            return got ? (int)got : -ENODATA;
        done += (size_t)got;
    }
    return 0;
}

int storage_write(const struct storage *storage, int file, struct span data, uint64_t offset) {
    for (size_t done = 0; done < data.size;) {
        ssize_t put = storage->write(file, data.data + done, data.size - done, offset + done);
        if (put == -EINTR)
            continue;
        if (put <= 0)
            return put ? (int)put : -EIO;
        done += (size_t)put;
    }
    return 0;
}
