/* TCP sockets, all of them non-blocking. */
#pragma once

#include <netdb.h>

#include "common/net/address.h"

/* The caller frees *found with freeaddrinfo(). Blocks. */
int tcp_resolve(const char *host, uint16_t port, struct addrinfo **found, struct error *err);

/* These return a socket or a negative errno. */
int tcp_socket(const struct addrinfo *address);
/* Sets a port of 0 to the free one that it takes. */
int tcp_listen(const char *host, uint16_t *port, struct error *err);
int tcp_listen_at(const struct host_port *address, struct error *err);
