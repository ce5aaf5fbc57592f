#include "common/storage/storage.h"

#include <limits.h>
#include <unistd.h>

#include "common/base/machine.h"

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

int folder_read(const struct folder *folder, const char *name, uint64_t most, struct buffer *out,
                struct file_status *status) {
    const struct storage *storage = folder->storage;
    struct file_status unwanted;
    status = status ? status : &unwanted;
    int file = storage->open(folder->descriptor, name, 0, 0);
    if (file < 0)
        return file;
    int r = storage->status(file, status);
    if (r == 0) {
        size_t size = MIN(status->size, most);
        uint8_t *data = buffer_extend(out, size);
        r = data ? storage_read(storage, file, data, size, size, 0) : -ENOMEM;
    }
    storage->close(file);
    return r;
}

int folder_write(const struct folder *folder, const char *name, mode_t mode, struct span bytes) {
    const struct storage *storage = folder->storage;
    int file = storage->open(folder->descriptor, name, OPEN_CREATE, mode);
    if (file < 0)
        return file;
    int r = storage_write(storage, file, bytes, 0);
    if (r == 0)
        r = storage->sync(file);
    int closed = storage->close(file);
    return r < 0 ? r : closed;
}

int folder_lock(const struct folder *folder, uint64_t wait_ms, struct error *err) {
    uint64_t deadline = now_ms() + wait_ms;
    int lock;
    while ((lock = folder->storage->lock(folder->descriptor)) == -EAGAIN && now_ms() < deadline)
        usleep(5000);
    if (lock == -EAGAIN)
        return error_set(err, -EBUSY, "another process keeps %s locked; use another folder",
                         folder->path);
    return lock < 0 ? error_system(err, lock, "locking %s", folder->path) : lock;
}

bool is_plain_name(struct span name) {
    return name.size > 0 && name.size <= NAME_MAX && name.data[0] != '.' &&
           !memchr(name.data, '/', name.size) && !memchr(name.data, '\0', name.size);
}
