/* The daemon's settings, parsed and checked. Flags override the environment, which overrides the
 * file, which overrides the defaults. */
#pragma once

#include "common/net/address.h"
#include "common/net/tls.h"
#include "daemon/config/settings.h"

enum {
    IO_THREADS_MAX = 64
};

typedef VEC(const char *) vec_texts;

struct options {
    struct settings settings; /* owns the texts below */
    vec_texts listen, roots, allowed;
    const char *node;
    const char *peer_interface;                   /* may be NULL */
    struct host_port peer_listen, metrics_listen; /* the host is empty if the port is off */
    struct tls_files tls;                         /* all three files, or none */
    bool insecure_peers;
    uint64_t memory;
    unsigned io_threads;       /* 0 for a number that suits the machine */
    uint64_t idle_exit_ms;     /* for an embedded daemon */
    uint64_t linger_ms;        /* for the snapshots of a job that has not closed cleanly */
    uint16_t replica_ports[2]; /* the first and the last; 0 for any */

    /* How the daemon was started. */
    bool embedded, tethered, cuda_worker;
};

/* Fails unless the text is well formed for the setting. */
int option_check(enum setting_key key, const char *text, struct error *err);

/* Fills the options from their settings, and checks that those go together. */
int options_settle(struct options *options, struct error *err);

/* Fails if a port would be opened without the TLS files or the roots that it needs. */
int options_check_guards(const struct options *options, struct error *err);

/* Fails unless the daemon may talk to peers at this host: over TLS, on loopback, or with
 * insecure-peers. */
int options_check_peer(const struct options *options, const char *host, struct error *err);

void options_free(struct options *options);
