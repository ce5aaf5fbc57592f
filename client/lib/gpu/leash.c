/* The socket between a call and the CUDA worker. It carries the descriptors of chunks, and by its
 * end each side tells the other to let go of the GPU memory, or that it has, without the daemon. */
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/lib/gpu/internal.h"
#include "common/base/machine.h"

enum {
    /* The socket may lie unread in a daemon that is stopped. */
    RECALL_MS = 1000
};

int leash_open(struct gpu_shards *gpu, struct error *err) {
    int r = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, gpu->sockets) < 0 ? -errno : 0;
    if (r == 0 && gpu->chunks.count)
        gpu->serving = (r = thread_start(&gpu->server, chunks_serve, gpu)) == 0;
    return r < 0 ? error_system(err, r, "sharing GPU memory") : 0;
}

void leash_close(struct gpu_shards *gpu) {
    /* A forked child may have it too. */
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

int gpu_shards_take_socket(struct gpu_shards *gpu) {
    if (!gpu_shards_message(gpu))
        return -1;
    int socket = gpu->sockets[1];
    gpu->sockets[1] = -1;
    return socket;
}

void gpu_shards_recall(struct gpu_shards *gpu) {
    if (!gpu || gpu->sockets[0] < 0)
        return;
    shutdown(gpu->sockets[0], SHUT_WR);
    struct pollfd ended = {gpu->sockets[0], POLLRDHUP, 0};
    for (uint64_t now = now_ms(), until = now + RECALL_MS; now < until; now = now_ms())
        if (poll(&ended, 1, (int)(until - now)) > 0)
            break;
    leash_close(gpu);
}

int gpu_shards_offer_again(struct gpu_shards *gpu, struct error *err) {
    gpu_shards_recall(gpu);
    return leash_open(gpu, err);
}
