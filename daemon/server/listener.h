/* The sockets on which trainers arrive. */
#pragma once

#include <sys/un.h>

#include "daemon/daemon.h"

/* Replaces the socket of a daemon that has died, but not of one that runs. */
int listener_open(struct daemon *daemon, const struct sockaddr_un *address, struct error *err);
int listener_open_tcp(struct daemon *daemon, const char *address, struct error *err);
void listeners_tick(struct daemon *daemon);
void listeners_close(struct daemon *daemon);
