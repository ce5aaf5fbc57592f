/* TLS 1.3 under connection.h, in which both ends prove who they are. OpenSSL is opened on demand,
 * so that libdcp needs only libc. */
#pragma once

#include <sys/types.h>

#include "common/base/error.h"
#include "common/base/util.h"

/* Paths of PEM files. */
struct tls_files {
    const char *ca, *certificate, *key;
};

struct tls_context;
struct tls;

int tls_context_new(const struct tls_files *files, struct tls_context **out, struct error *err);
void tls_context_free(struct tls_context *context);

struct tls_handshake {
    bool as_server;
    uint64_t timeout_ms;

    /* With a context, the other end's certificate must be signed by the CA and, if there are
     * `names`, bear one of them. */
    struct tls_context *context;
    const char *const *names;
    size_t name_count;

    /* Without a context, both ends prove that they have this key. */
    struct span key;
};

/* Borrows the socket, which is non-blocking. */
int tls_open(int socket, const struct tls_handshake *handshake, struct tls **out,
             struct error *err);

/* These return bytes, -EAGAIN, or an error. */
ssize_t tls_read(struct tls *tls, void *data, size_t size, struct error *err);
ssize_t tls_write(struct tls *tls, struct span data, struct error *err);

void tls_close(struct tls *tls);
