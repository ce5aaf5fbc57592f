/* This node's addresses, as numeric text. */
#pragma once

#include "common/base/text.h"

typedef VEC(struct shown) vec_hosts;

/* The one from which `host` is reached. False if that is loopback, or cannot be told. Blocks only
 * if `may_resolve` is set; without that, `host` must be numeric. */
bool network_address_towards(const char *host, bool may_resolve, struct shown *own);

/* That of the first interface in a list like "ib0,bond0" that has one; of IPv4 if there is one. */
int network_address_of(const char *interfaces, struct shown *own, struct error *err);

/* Appends those that other nodes might reach, unless they are there already, until there are
 * `most`. False if memory runs out. */
bool network_add_addresses(vec_hosts *hosts, size_t most);
