/* The sockets on which trainers arrive. */
#pragma once

#include "daemon/daemon.h"
#include "daemon/service/manager.h"

/* Those that systemd has passed and those of the settings; without a Unix socket among them, the
 * default one too. Replaces the socket of a daemon that has died, but not of one that runs. */
int listeners_open(struct daemon *daemon, vec_passed *passed, struct error *err);

/* Whether one needs a tick to go on. */
bool listeners_paused(const struct daemon *daemon);
void listeners_tick(struct daemon *daemon);
void listeners_close(struct daemon *daemon);
