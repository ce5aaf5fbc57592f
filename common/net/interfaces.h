/* This node's addresses, as numeric text. */
#pragma once

#include "common/base/text.h"

typedef VEC(struct shown) vec_hosts;

/* Finds this node's address on the route to `host`. Returns false if that is loopback, or cannot be
 * told. Blocks only if `may_resolve` is set; without it, `host` must be numeric. */
bool network_address_towards(const char *host, bool may_resolve, struct shown *own);

/* Finds the address of the first interface, in a list like "ib0,bond0", that has an address. IPv4
 * is preferred. */
int network_address_of(const char *interfaces, struct shown *own, struct error *err);

/* Appends the addresses that other nodes might reach, without repeating any, until the list has
 * `most`. Returns false if memory runs out. */
bool network_add_addresses(vec_hosts *hosts, size_t most);
