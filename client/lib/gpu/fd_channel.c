#include "client/lib/gpu/fd_channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/lib/gpu/chunks.h"
#include "common/base/machine.h"

enum {
    /* The wait is limited, because the worker's end may lie unread in a daemon that is stopped. */
    REVOKE_TIMEOUT_MS = 1000
};

int fd_channel_open(struct gpu_shards *gpu, struct error *err) {
    int r = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, gpu->sockets) < 0 ? -errno : 0;
    if (r == 0 && gpu->chunks.count)
        gpu->serving = (r = thread_start(&gpu->server, chunks_serve, gpu)) == 0;
    return r < 0 ? error_system(err, r, "sharing GPU memory") : 0;
}

void fd_channel_close(struct gpu_shards *gpu) {
    /* close() alone would not end the channel, since a forked child may hold the socket too. */
    if (gpu->sockets[0] >= 0)
        shutdown(gpu->sockets[0], SHUT_RDWR);
    if (gpu->serving)
        pthread_join(gpu->server, NULL);
    gpu->serving = false;
    for (size_t i = 0; i < COUNT_OF(gpu->sockets); i++) {
        if (gpu->sockets[i] >= 0)
            close(gpu->sockets[i]);
        gpu->sockets[i] = -1;
    }
}

int fd_channel_take_worker_end(struct gpu_shards *gpu) {
    if (!gpu || !gpu->message.n_shards)
        return -1;
    int socket = gpu->sockets[1];
    gpu->sockets[1] = -1;
    return socket;
}

void fd_channel_revoke(struct gpu_shards *gpu) {
    if (!gpu || gpu->sockets[0] < 0)
        return;
    shutdown(gpu->sockets[0], SHUT_WR);
    struct pollfd ended = {gpu->sockets[0], POLLRDHUP, 0};
    for (uint64_t now = now_ms(), until = now + REVOKE_TIMEOUT_MS; now < until; now = now_ms())
        if (poll(&ended, 1, (int)(until - now)) > 0)
            break;
    fd_channel_close(gpu);
}

int fd_channel_reopen(struct gpu_shards *gpu, struct error *err) {
    fd_channel_revoke(gpu);
    return fd_channel_open(gpu, err);
}
