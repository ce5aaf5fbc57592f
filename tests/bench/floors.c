/* The least that a save or load must do, for the benchmark to load through ctypes. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/copy/kernel.h"
#include "common/net/tls.h"

struct job {
    const struct copy_kernel *kernel;
    uint8_t *staging;
    const uint64_t *addresses, *offsets; /* one more offset than there are addresses */
    size_t count;
    int file;
    bool writing; /* to the file, or to the staging buffer */
    uint64_t size, chunk;
    atomic_size_t next;
    atomic_bool failed;
};

static void run_threads(void *(*run)(void *), struct job *job, size_t count) {
    pthread_t threads[64];
    size_t started = 0;
    while (started + 1 < MIN(count, COUNT_OF(threads)) &&
           pthread_create(&threads[started], NULL, run, job) == 0)
        started++;
    run(job);
    while (started)
        pthread_join(threads[--started], NULL);
}

static void *copy_tensors(void *argument) {
    struct job *job = argument;
    for (size_t i; (i = job->next++) < job->count;) {
        uint8_t *staging = job->staging + job->offsets[i], *tensor = (uint8_t *)job->addresses[i];
        job->kernel->copy(job->writing ? staging : tensor, job->writing ? tensor : staging,
                          job->offsets[i + 1] - job->offsets[i]);
    }
    copy_fence();
    return NULL;
}

/* Copies every tensor into the staging buffer, or out of it, with the nth kernel, the last of which
 * is memcpy(). Returns 1, 0 if this processor cannot run that kernel, or -1 after the last. */
int floor_copy(int kernel, uint8_t *staging, const uint64_t *addresses, const uint64_t *offsets,
               size_t count, int to_staging, size_t threads) {
    struct job job = {&copy_kernels[kernel], staging, addresses, offsets, .count = count,
                      .writing = to_staging};
    if (!job.kernel->name || !job.kernel->usable())
        return job.kernel->name ? 0 : -1;
    run_threads(copy_tensors, &job, threads);
    return 1;
}

static void *transfer_chunks(void *argument) {
    struct job *job = argument;
    for (uint64_t at; (at = job->next++ * job->chunk) < job->size;) {
        size_t size = MIN(job->chunk, job->size - at);
        ssize_t done = job->writing ? pwrite(job->file, job->staging + at, size, (off_t)at)
                                    : pread(job->file, job->staging + at, size, (off_t)at);
        if (done != (ssize_t)size)
            job->failed = true;
    }
    return NULL;
}

/* Writes a new file and syncs it, or reads one; directly where that is allowed. Returns 0 or -1. */
int floor_disk(const char *path, int writing, uint8_t *staging, size_t size, size_t chunk,
               size_t threads) {
    struct job job = {.staging = staging, .writing = writing, .size = size, .chunk = chunk};
    job.file = open(path, writing ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY, 0600);
    if (job.file < 0)
        return -1;
    fcntl(job.file, F_SETFL, O_DIRECT);
    if (writing)
        (void)!fallocate(job.file, 0, 0, (off_t)size);
    run_threads(transfer_chunks, &job, threads);
    bool failed = job.failed || (writing && fsync(job.file) < 0);
    return close(job.file) < 0 || failed ? -1 : 0;
}

/* Sends or receives the staging buffer on a blocking socket, with the cipher of replicas if it is
 * `secure`. Returns 0 or -1. */
int floor_stream(int socket, int secure, int sending, uint8_t *staging, size_t size) {
    struct tls *tls = NULL;
    struct error err;
    struct tls_handshake handshake = {
        .as_server = sending, .timeout_ms = 10000, .key = span_of("a key for the floor")};
    if (secure && tls_open(socket, &handshake, &tls, &err))
        return -1;
    size_t done = 0;
    for (ssize_t moved = 1; moved > 0 && done < size; done += (size_t)MAX(moved, 0)) {
        if (tls)
            moved = sending ? tls_write(tls, (struct span){staging + done, size - done}, &err)
                            : tls_read(tls, staging + done, size - done, &err);
        else
            moved = sending ? send(socket, staging + done, size - done, 0)
                            : recv(socket, staging + done, size - done, 0);
    }
    tls_close(tls);
    return done == size ? 0 : -1;
}
