/* A forked child must not keep the trainer's connection or a staging buffer alive. Forks are held
 * whenever such a descriptor exists that the child's handler could not find. */
#pragma once

#include "client/lib/client.h"

/* Taken before a client's mutex. */
void forks_hold(void);
void forks_allow(void);

/* Forks are held. */
void forks_add(dcp_client *client);
void forks_remove(dcp_client *client);
