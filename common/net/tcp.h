/* TCP sockets, all of them non-blocking. */
#pragma once

#include <netdb.h>

#include "common/net/address.h"

/* The caller frees *found with freeaddrinfo(). Blocks. */
int tcp_resolve(const char *host, uint16_t port, struct addrinfo **found, struct error *err);

/* These return a socket or a negative errno. */
int tcp_socket(const struct addrinfo *address);
/* If *port is 0, takes a free port and sets *port to it. */
int tcp_listen(const char *host, uint16_t *port, struct error *err);
int tcp_listen_at(const struct host_port *address, struct error *err);
