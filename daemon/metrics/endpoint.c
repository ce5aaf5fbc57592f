#include "daemon/metrics/endpoint.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/net/tcp.h"
#include "daemon/metrics/exposition.h"

enum {
    REQUEST_MAX = 16384,
    SILENCE_S = 10,
    PAUSE_US = 250000,
};

struct endpoint {
    struct daemon *daemon;
    struct event_base *base;
    struct evhttp *http;
    int bell; /* rung to end the thread */
    struct event *ringing;
    pthread_t thread;
    struct work ended;
};

struct scrape {
    struct daemon *daemon;
    struct buffer text;
};

static void gather(void *context) {
    struct scrape *scrape = context;
    exposition_write(scrape->daemon, &scrape->text);
}

static void on_scrape(struct evhttp_request *request, void *context) {
    const struct endpoint *endpoint = context;
    struct scrape scrape = {.daemon = endpoint->daemon};
    work_on_loop(endpoint->daemon->workers, gather, &scrape);
    if (scrape.text.failed || evbuffer_add(evhttp_request_get_output_buffer(request),
                                           scrape.text.at, scrape.text.count) < 0) {
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
    } else {
        evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                          "text/plain; version=0.0.4; charset=utf-8");
        evhttp_send_reply(request, HTTP_OK, "OK", NULL);
    }
    buffer_free(&scrape.text);
}

static void on_other(struct evhttp_request *request, void *context) {
    (void)context;
    evhttp_send_error(request, HTTP_NOTFOUND, "Not Found; see /metrics");
}

/* Out of descriptors, the socket stays readable, and the thread would spin. */
static void on_accept_failed(struct evconnlistener *listener, void *context) {
    (void)listener;
    (void)context;
    usleep(PAUSE_US);
}

static void on_bell(evutil_socket_t bell, short events, void *base) {
    (void)bell;
    (void)events;
    event_base_loopbreak(base);
}

static void *serve(void *argument) {
    struct endpoint *endpoint = argument;
    event_base_dispatch(endpoint->base);
    work_submit(endpoint->daemon->workers, &endpoint->ended);
    return NULL;
}

static void endpoint_free(struct endpoint *endpoint) {
    if (endpoint->http)
        evhttp_free(endpoint->http);
    if (endpoint->ringing)
        event_free(endpoint->ringing);
    if (endpoint->base)
        event_base_free(endpoint->base);
    if (endpoint->bell >= 0)
        close(endpoint->bell);
    endpoint->daemon->endpoint = NULL;
    free(endpoint);
}

static void on_ended(struct work *work) {
    struct endpoint *endpoint = CONTAINER_OF(work, struct endpoint, ended);
    pthread_join(endpoint->thread, NULL);
    endpoint_free(endpoint);
}

/* Takes the socket. */
static bool prepare(struct endpoint *endpoint, int socket) {
    struct evhttp_bound_socket *bound = NULL;
    if ((endpoint->bell = eventfd(0, EFD_CLOEXEC)) >= 0 && (endpoint->base = event_base_new()) &&
        (endpoint->http = evhttp_new(endpoint->base)))
        bound = evhttp_accept_socket_with_handle(endpoint->http, socket);
    if (!bound) {
        close(socket);
        return false;
    }
    evconnlistener_set_error_cb(evhttp_bound_socket_get_listener(bound), on_accept_failed);
    evhttp_set_allowed_methods(endpoint->http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_max_headers_size(endpoint->http, REQUEST_MAX);
    evhttp_set_max_body_size(endpoint->http, REQUEST_MAX);
    evhttp_set_timeout(endpoint->http, SILENCE_S);
    evhttp_set_gencb(endpoint->http, on_other, NULL);
    endpoint->ringing = event_new(endpoint->base, endpoint->bell, EV_READ, on_bell, endpoint->base);
    return endpoint->ringing && event_add(endpoint->ringing, NULL) == 0 &&
           evhttp_set_cb(endpoint->http, "/metrics", on_scrape, endpoint) == 0;
}

int endpoint_start(struct daemon *daemon, struct error *err) {
    const struct host_port *address = &daemon->options.metrics_listen;
    if (!*address->host)
        return 0;
    int socket = tcp_listen_at(address, err);
    if (socket < 0) {
        error_prefix(err, "--metrics-listen");
        return socket;
    }
    struct endpoint *endpoint = daemon->endpoint = malloc(sizeof *endpoint);
    if (!endpoint) {
        close(socket);
        return error_memory(err);
    }
    *endpoint = (struct endpoint){.daemon = daemon, .ended.done = on_ended};
    int r = prepare(endpoint, socket) ? thread_start(&endpoint->thread, serve, endpoint) : -ENOMEM;
    if (r == 0)
        return 0;
    endpoint_free(endpoint);
    return error_system(err, r, "starting to serve metrics");
}

bool endpoint_stop(struct daemon *daemon) {
    if (daemon->endpoint)
        eventfd_write(daemon->endpoint->bell, 1);
    return !daemon->endpoint;
}
