#include "daemon/runtime/acceptor.h"

#include "common/base/util.h"
#include "daemon/service/log.h"

static void on_connection(uv_poll_t *poll, int status, int events) {
    (void)status;
    (void)events;
    struct acceptor *acceptor = CONTAINER_OF(poll, struct acceptor, poll);
    int socket;
    while ((socket = accept4(acceptor->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0)
        acceptor->accepted(acceptor, socket);
    /* Out of descriptors, the socket stays readable, and polling it would spin. */
    if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
        log_line(LOG_ERR, "cannot accept a connection: %s", strerror(errno));
        uv_poll_stop(poll);
        acceptor->paused = true;
    }
}

int acceptor_start(struct acceptor *acceptor, uv_loop_t *loop, int socket,
                   void (*accepted)(struct acceptor *acceptor, int socket)) {
    *acceptor = (struct acceptor){.socket = socket, .accepted = accepted};
    int r = uv_poll_init(loop, &acceptor->poll, socket);
    if (r == 0)
        uv_poll_start(&acceptor->poll, UV_READABLE, on_connection);
    return r;
}

void acceptor_tick(struct acceptor *acceptor) {
    if (acceptor->paused)
        uv_poll_start(&acceptor->poll, UV_READABLE, on_connection);
    acceptor->paused = false;
}
