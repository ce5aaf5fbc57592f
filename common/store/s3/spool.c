#include "common/store/s3/spool.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/error.h"

struct spool {
    int descriptor;
    const char *folder; /* for messages */
    void *mapping;
    size_t size;
};

/* Returns a descriptor, or -1 with errno set. */
static int create_unnamed_file(const char **folder) {
    const char *folders[] = {getenv("TMPDIR"), "/var/tmp", "/tmp"};
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        if (!folders[i] || !*folders[i])
            continue;
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/dcpd-part-XXXXXX", folders[i]);
        int descriptor = mkostemp(path, O_CLOEXEC);
        if (descriptor >= 0) {
            unlink(path);
            *folder = folders[i];
            return descriptor;
        }
    }
    *folder = "memory";
    return memfd_create("dcpd-part", MFD_CLOEXEC);
}

int spool_new(size_t size, struct spool **out) {
    struct spool *spool = calloc(1, sizeof *spool);
    if (!spool)
        return -ENOMEM;
    spool->size = size;
    spool->descriptor = create_unnamed_file(&spool->folder);
    spool->mapping = spool->descriptor < 0
                         ? MAP_FAILED
                         : mmap(NULL, size, PROT_READ, MAP_SHARED, spool->descriptor, 0);
    if (spool->mapping == MAP_FAILED) {
        int r = -errno;
        spool_free(spool);
        return r;
    }
    *out = spool;
    return 0;
}

/* A write through the mapping would turn a full disk into SIGBUS, so this uses pwrite(). */
int spool_write(struct spool *spool, struct span data, uint64_t offset) {
    while (data.size) {
        ssize_t written =
            TEMP_FAILURE_RETRY(pwrite(spool->descriptor, data.data, data.size, (off_t)offset));
        if (written < 0) {
            int code = errno;
            return error_explain(-code,
                                 "a part of the upload could not be assembled in %s (%s); raise "
                                 "--memory, or set the daemon's TMPDIR",
                                 spool->folder, strerror(code));
        }
        data = span_from(data, (size_t)written);
        offset += (uint64_t)written;
    }
    return 0;
}

struct span spool_content(const struct spool *spool) {
    return (struct span){spool->mapping, spool->size};
}

void spool_free(struct spool *spool) {
    if (!spool)
        return;
    if (spool->mapping != MAP_FAILED)
        munmap(spool->mapping, spool->size);
    if (spool->descriptor >= 0)
        close(spool->descriptor);
    free(spool);
}
