/* The functions of OpenSSL that tls.c calls. */
#pragma once

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "common/base/symbols.h"

/* clang-format off */
#define SSL_FUNCTIONS(X) \
    X(TLS_method) X(SSL_CTX_new) X(SSL_CTX_free) X(SSL_CTX_ctrl) X(SSL_CTX_set_verify) \
    X(SSL_CTX_load_verify_locations) X(SSL_CTX_use_certificate_chain_file) \
    X(SSL_CTX_use_PrivateKey_file) X(SSL_CTX_set_num_tickets) X(SSL_new) X(SSL_free) \
    X(SSL_set_fd) X(SSL_add1_host) X(SSL_accept) X(SSL_connect) X(SSL_read) X(SSL_write) \
    X(SSL_get_error) X(SSL_get_verify_result) X(X509_verify_cert_error_string) X(ERR_get_error) \
    X(ERR_clear_error) X(ERR_reason_error_string) X(SSL_set_ex_data) X(SSL_get_ex_data) \
    X(SSL_CTX_set_psk_client_callback) X(SSL_CTX_set_psk_server_callback) \
    X(SSL_CTX_set_ciphersuites)
/* clang-format on */

struct openssl {
    SSL_FUNCTIONS(SYMBOL_FIELD)
};

/* A program that is linked with OpenSSL calls this before any other TLS function, so that
 * libssl.so.3 is not opened. */
void tls_use(const struct openssl *linked);
