#include "daemon/server/metrics_endpoint.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/net/tcp.h"
#include "daemon/server/metrics_text.h"

enum {
    REQUEST_MAX = 16384,
    SILENCE_S = 10,
    PAUSE_US = 250000,
};

struct metrics_endpoint {
    struct metrics_endpoint **slot;
    struct jobs *jobs;
    struct event_base *base;
    struct evhttp *http;
    int stop_event; /* written to end the thread */
    struct event *stopping;
    pthread_t thread;
    struct work ended;
};

struct scrape {
    struct jobs *jobs;
    struct buffer text;
};

static void gather(void *context) {
    struct scrape *scrape = context;
    metrics_text_write(scrape->jobs, &scrape->text);
}

static void on_scrape(struct evhttp_request *request, void *context) {
    const struct metrics_endpoint *endpoint = context;
    struct scrape scrape = {.jobs = endpoint->jobs};
    work_on_loop(endpoint->jobs->node->workers, gather, &scrape);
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

static void on_stop(evutil_socket_t stop_event, short events, void *base) {
    (void)stop_event;
    (void)events;
    event_base_loopbreak(base);
}

static void *serve(void *argument) {
    struct metrics_endpoint *endpoint = argument;
    event_base_dispatch(endpoint->base);
    work_submit(endpoint->jobs->node->workers, &endpoint->ended);
    return NULL;
}

static void endpoint_free(struct metrics_endpoint *endpoint) {
    if (endpoint->http)
        evhttp_free(endpoint->http);
    if (endpoint->stopping)
        event_free(endpoint->stopping);
    if (endpoint->base)
        event_base_free(endpoint->base);
    if (endpoint->stop_event >= 0)
        close(endpoint->stop_event);
    *endpoint->slot = NULL;
    free(endpoint);
}

static void on_ended(struct work *work) {
    struct metrics_endpoint *endpoint = CONTAINER_OF(work, struct metrics_endpoint, ended);
    pthread_join(endpoint->thread, NULL);
    endpoint_free(endpoint);
}

/* Takes the socket. */
static bool prepare(struct metrics_endpoint *endpoint, int socket) {
    struct evhttp_bound_socket *bound = NULL;
    if ((endpoint->stop_event = eventfd(0, EFD_CLOEXEC)) >= 0 &&
        (endpoint->base = event_base_new()) && (endpoint->http = evhttp_new(endpoint->base)))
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
    endpoint->stopping =
        event_new(endpoint->base, endpoint->stop_event, EV_READ, on_stop, endpoint->base);
    return endpoint->stopping && event_add(endpoint->stopping, NULL) == 0 &&
           evhttp_set_cb(endpoint->http, "/metrics", on_scrape, endpoint) == 0;
}

int metrics_endpoint_start(struct metrics_endpoint **slot, struct jobs *jobs, struct error *err) {
    const struct host_port *address = &jobs->node->options.metrics_listen;
    if (!*address->host)
        return 0;
    int socket = tcp_listen_at(address, err);
    if (socket < 0) {
        error_prefix(err, "--metrics-listen");
        return socket;
    }
    struct metrics_endpoint *endpoint = *slot = malloc(sizeof *endpoint);
    if (!endpoint) {
        close(socket);
        return error_memory(err);
    }
    *endpoint = (struct metrics_endpoint){.slot = slot, .jobs = jobs, .ended.done = on_ended};
    int r = prepare(endpoint, socket) ? thread_start(&endpoint->thread, serve, endpoint) : -ENOMEM;
    if (r == 0)
        return 0;
    endpoint_free(endpoint);
    return error_system(err, r, "starting to serve metrics");
}

bool metrics_endpoint_stop(struct metrics_endpoint *endpoint) {
    if (endpoint)
        eventfd_write(endpoint->stop_event, 1);
    return !endpoint;
}
