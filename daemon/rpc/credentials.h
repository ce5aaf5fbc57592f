/* Credentials for peers: read from files, or made for one attempt of a job. */
#pragma once

#include "common/net/interfaces.h"
#include "common/net/tls.h"
#include "daemon/rpc/rpc.h"

/* These fill zeroed credentials, which need credentials_free() even on failure. */
int credentials_read(struct credentials *credentials, const struct tls_files *files,
                     struct error *err);

/* A self-signed certificate for the hosts that is its own CA: whoever has its key is a member. */
int credentials_generate(struct credentials *credentials, const vec_hosts *hosts,
                         struct error *err);

bool credentials_copy(struct credentials *copy, const struct credentials *credentials);

void credentials_free(struct credentials *credentials);

/* The Unix time at which the first certificate in this PEM text expires; 0 if it cannot be read. */
uint64_t certificate_expiry(const char *certificate);
