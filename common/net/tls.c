#include "common/net/tls.h"

#include <dlfcn.h>
#include <poll.h>
#include <stdio.h>

#include "common/base/machine.h"
#include "common/net/openssl.h"

static struct openssl ssl;
static bool loaded;

void tls_use(const struct openssl *linked) {
    ssl = *linked;
    loaded = true;
}

static void load(void) {
    if (loaded)
        return;
    void *library = dlopen("libssl.so.3", RTLD_NOW | RTLD_LOCAL);
    loaded = library && !symbols_find(library, SYMBOL_NAMES(SSL_FUNCTIONS), &ssl);
}

static const char *reason(const char *fallback) {
    unsigned long code = ssl.ERR_get_error();
    const char *text =
        ERR_SYSTEM_ERROR(code) ? strerror(ERR_GET_REASON(code)) : ssl.ERR_reason_error_string(code);
    ssl.ERR_clear_error();
    return code && text ? text : fallback;
}

static int new_context(SSL_CTX **out, struct error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!loaded)
        return error_set(err, -ENOSYS, "TCP needs OpenSSL 3, and libssl.so.3 did not load");
    SSL_CTX *context = *out = ssl.SSL_CTX_new(ssl.TLS_method());
    if (!context)
        return error_memory(err);
    ssl.SSL_CTX_ctrl(context, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, NULL);
    ssl.SSL_CTX_ctrl(context, SSL_CTRL_MODE,
                     SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER, NULL);
    ssl.SSL_CTX_set_num_tickets(context, 0);
    ssl.SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    return 0;
}

int tls_context_new(const struct tls_files *files, struct tls_context **out, struct error *err) {
    if (!files->ca || !files->certificate || !files->key)
        return error_set(err, -EINVAL,
                         "TCP needs certificates: set DCPD_TLS_CA, DCPD_TLS_CERT and DCPD_TLS_KEY");
    SSL_CTX *context = NULL;
    int r = new_context(&context, err);
    if (r < 0)
        return r;
    const char *file = files->ca;
    if (ssl.SSL_CTX_load_verify_locations(context, file, NULL) != 1 ||
        ssl.SSL_CTX_use_certificate_chain_file(context, file = files->certificate) != 1 ||
        ssl.SSL_CTX_use_PrivateKey_file(context, file = files->key, SSL_FILETYPE_PEM) != 1) {
        ssl.SSL_CTX_free(context);
        return error_set(err, -EINVAL, "cannot use %s for TLS: %s", file, reason("it is not PEM"));
    }
    *out = (struct tls_context *)context;
    return 0;
}

void tls_context_free(struct tls_context *context) {
    if (context)
        ssl.SSL_CTX_free((SSL_CTX *)context);
}

/* Sets `events` to what a result of -EAGAIN waits for. */
static int check(SSL *connection, int result, short *events, struct error *err) {
    if (result > 0)
        return result;
    int kind = ssl.SSL_get_error(connection, result);
    *events = kind == SSL_ERROR_WANT_WRITE ? POLLOUT : POLLIN;
    if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE)
        return -EAGAIN;
    long verdict = ssl.SSL_get_verify_result(connection);
    if (verdict != X509_V_OK)
        return error_set(err, -EACCES, "the other end's certificate was refused: %s",
                         ssl.X509_verify_cert_error_string(verdict));
    return error_set(err, -ECONNABORTED, "the TLS connection has ended: %s",
                     reason("it was closed"));
}

/* Takes the connection. */
static int shake_hands(SSL *connection, bool ready, int socket, bool as_server, uint64_t timeout_ms,
                       struct tls **out, struct error *err) {
    ready = ready && ssl.SSL_set_fd(connection, socket) == 1;
    int r = ready ? -EAGAIN : error_set(err, -EINVAL, "cannot set TLS up: %s", reason("bad name"));
    for (uint64_t deadline = now_ms() + timeout_ms; r == -EAGAIN;) {
        struct pollfd wait = {socket, 0, 0};
        r = check(connection, (as_server ? ssl.SSL_accept : ssl.SSL_connect)(connection),
                  &wait.events, err);
        if (r == -EAGAIN && now_ms() > deadline)
            r = error_set(err, -ETIMEDOUT, "the TLS handshake got no answer");
        if (r == -EAGAIN)
            poll(&wait, 1, 250);
    }
    if (r < 0)
        ssl.SSL_free(connection);
    else
        *out = (struct tls *)connection;
    return MIN(r, 0);
}

static int open_with_certificates(int socket, const struct tls_handshake *handshake,
                                  struct tls **out, struct error *err) {
    SSL *connection = ssl.SSL_new((SSL_CTX *)handshake->context);
    bool ready = connection;
    for (size_t i = 0; ready && i < handshake->name_count; i++)
        ready = ssl.SSL_add1_host(connection, handshake->names[i]) == 1;
    return shake_hands(connection, ready, socket, handshake->as_server, handshake->timeout_ms, out,
                       err);
}

static unsigned give_key(SSL *connection, const char *identity, uint8_t *out, unsigned room) {
    (void)identity;
    const struct span *key = ssl.SSL_get_ex_data(connection, 0);
    if (!key || key->size > room)
        return 0;
    memcpy(out, key->data, key->size);
    return (unsigned)key->size;
}

static unsigned offer_key(SSL *connection, const char *hint, char *identity, unsigned identity_room,
                          uint8_t *out, unsigned room) {
    snprintf(identity, identity_room, "dcpd");
    return give_key(connection, hint, out, room);
}

/* The context trusts no CA and has no certificate, so the key is the only way in. */
static int open_with_key(int socket, const struct tls_handshake *handshake, struct tls **out,
                         struct error *err) {
    struct span key = handshake->key;
    SSL_CTX *context = NULL;
    int r = new_context(&context, err);
    if (r < 0)
        return r;
    if (handshake->as_server)
        ssl.SSL_CTX_set_verify(context, SSL_VERIFY_NONE, NULL);
    ssl.SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
    ssl.SSL_CTX_set_psk_server_callback(context, give_key);
    ssl.SSL_CTX_set_psk_client_callback(context, offer_key);
    SSL *connection = ssl.SSL_new(context);
    ssl.SSL_CTX_free(context);
    bool ready = connection && ssl.SSL_set_ex_data(connection, 0, &key) == 1;
    r = shake_hands(connection, ready, socket, handshake->as_server, handshake->timeout_ms, out,
                    err);
    if (r == 0)
        ssl.SSL_set_ex_data(connection, 0, NULL);
    return r;
}

int tls_open(int socket, const struct tls_handshake *handshake, struct tls **out,
             struct error *err) {
    return (handshake->context ? open_with_certificates : open_with_key)(socket, handshake, out,
                                                                         err);
}

ssize_t tls_read(struct tls *tls, void *data, size_t size, struct error *err) {
    short events;
    return check((SSL *)tls, ssl.SSL_read((SSL *)tls, data, (int)MIN(size, GIB)), &events, err);
}

ssize_t tls_write(struct tls *tls, struct span data, struct error *err) {
    short events;
    return check((SSL *)tls, ssl.SSL_write((SSL *)tls, data.data, (int)MIN(data.size, GIB)),
                 &events, err);
}

void tls_close(struct tls *tls) {
    if (tls)
        ssl.SSL_free((SSL *)tls);
}
