/* The daemon's settings: flags over environment over defaults. */
#pragma once

#include "common/base/error.h"
#include "common/base/vec.h"
#include "common/bridge/tls.h"

typedef VEC(const char *) vec_texts;

struct options {
    vec_texts listen, roots, allowed;
    const char *peer_listen, *node;
    struct tls_files tls; /* all or none */
    bool insecure_peers;
    uint64_t memory;
    uint64_t idle_exit_ms;     /* for an embedded daemon */
    uint64_t linger_ms;        /* for the snapshots of a job that has not closed cleanly */
    uint16_t replica_ports[2]; /* the first and the last; 0 for any */
    bool embedded, cuda_worker;
};

/* Returns 0, 1 if it has printed the help or the version, or an error. */
int options_parse(struct options *options, int argc, char **argv, struct error *err);
void options_free(struct options *options);
