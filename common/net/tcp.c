#include "common/net/tcp.h"

#include <netinet/tcp.h>
#include <stdio.h>
#include <unistd.h>

int tcp_resolve(const char *host, uint16_t port, struct addrinfo **found, struct error *err) {
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    int r = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, found);
    return r ? error_set(err, -EHOSTUNREACH, "looking up %s: %s", host, gai_strerror(r)) : 0;
}

int tcp_socket(const struct addrinfo *address) {
    int opened = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (opened < 0)
        return -errno;
    /* Connections that a listener accepts inherit these. */
    setsockopt(opened, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(opened, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    setsockopt(opened, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    return opened;
}

int tcp_listen(const char *host, uint16_t *port, struct error *err) {
    struct addrinfo *found;
    int r = tcp_resolve(host, *port, &found, err);
    if (r < 0)
        return r;
    /* Both families have the port in this place. */
    struct sockaddr_in6 bound = {0};
    socklen_t size = sizeof bound;
    int listening = r = tcp_socket(found);
    if (r >= 0 && (bind(r, found->ai_addr, found->ai_addrlen) < 0 || listen(r, SOMAXCONN) < 0 ||
                   getsockname(r, (struct sockaddr *)&bound, &size) < 0)) {
        r = -errno;
        close(listening);
    }
    freeaddrinfo(found);
    if (r == -EAFNOSUPPORT && strcmp(host, "::") == 0)
        return tcp_listen("0.0.0.0", port, err);
    if (r < 0)
        return error_system(err, r, "listening on %s, port %u", host, *port);
    *port = ntohs(bound.sin6_port);
    return r;
}

int tcp_listen_at(const struct host_port *address, struct error *err) {
    uint16_t port = (uint16_t)strtoul(address->port, NULL, 10);
    return tcp_listen(address->host, &port, err);
}
