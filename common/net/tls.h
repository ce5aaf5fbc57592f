/* Mutual TLS for clients over TCP, and between depots. OpenSSL is opened on demand, so that libdcp
 * needs only libc. */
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

/* Shakes hands on a non-blocking socket, which it borrows. The other end's certificate must be
 * signed by the CA and, unless `names` is empty, bear one of those. The thread must block SIGPIPE.
 */
int tls_open(struct tls_context *context, int socket, bool as_server, const char *const *names,
             size_t name_count, uint64_t timeout_ms, struct tls **out, struct error *err);

/* Likewise without certificates: both ends prove that they have the key. */
int tls_open_shared(int socket, bool as_server, struct span key, uint64_t timeout_ms,
                    struct tls **out, struct error *err);

/* These return bytes, -EAGAIN, or an error. */
ssize_t tls_read(struct tls *tls, void *data, size_t size, struct error *err);
ssize_t tls_write(struct tls *tls, struct span data, struct error *err);

void tls_close(struct tls *tls);
