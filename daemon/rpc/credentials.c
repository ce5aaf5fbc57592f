#include "daemon/rpc/credentials.h"

#include <arpa/inet.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <stdio.h>

static int read_file(const char *path, char **text, struct error *err) {
    size_t room = 0;
    FILE *file = fopen(path, "re");
    int r = file && getdelim(text, &room, '\0', file) > 0 ? 0 : errno ? -errno : -ENODATA;
    if (file)
        fclose(file);
    return r < 0 ? error_system(err, r, "reading %s", path) : 0;
}

int credentials_read(struct credentials *credentials, const struct tls_files *files,
                     struct error *err) {
    int r = read_file(files->ca, &credentials->ca, err);
    if (r == 0)
        r = read_file(files->certificate, &credentials->certificate, err);
    return r < 0 ? r : read_file(files->key, &credentials->key, err);
}

static X509_EXTENSION *alternative_names(const vec_hosts *hosts) {
    struct buffer text = {0};
    for (size_t i = 0; i < hosts->count; i++) {
        const char *host = hosts->at[i].text;
        struct in6_addr parsed;
        bool numeric =
            inet_pton(AF_INET, host, &parsed) == 1 || inet_pton(AF_INET6, host, &parsed) == 1;
        buffer_print(&text, "%s%s:%s", i ? "," : "", numeric ? "IP" : "DNS", host);
    }
    X509_EXTENSION *names =
        text.failed ? NULL
                    : X509V3_EXT_conf_nid(NULL, NULL, NID_subject_alt_name, buffer_text(&text));
    buffer_free(&text);
    return names;
}

static bool fill_certificate(X509 *certificate, EVP_PKEY *key, const vec_hosts *hosts) {
    enum {
        DAY = 24 * 3600
    };
    X509_EXTENSION *names = alternative_names(hosts);
    X509_NAME *subject = X509_get_subject_name(certificate);
    /* The nodes' clocks may disagree, and the key goes with its attempt. */
    bool filled = names && X509_set_version(certificate, X509_VERSION_3) &&
                  ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) &&
                  X509_gmtime_adj(X509_getm_notBefore(certificate), -30L * DAY) &&
                  X509_gmtime_adj(X509_getm_notAfter(certificate), 3650L * DAY) &&
                  X509_NAME_add_entry_by_txt(subject, "CN", MBSTRING_ASC,
                                             (const uint8_t *)"dcpd job", -1, -1, 0) &&
                  X509_set_issuer_name(certificate, subject) && X509_set_pubkey(certificate, key) &&
                  X509_add_ext(certificate, names, -1) && X509_sign(certificate, key, EVP_sha256());
    X509_EXTENSION_free(names);
    return filled;
}

static char *take_text(BIO *memory) {
    char *data;
    long size = BIO_get_mem_data(memory, &data);
    char *text = strndup(data, (size_t)size);
    BIO_reset(memory);
    return text;
}

int credentials_generate(struct credentials *credentials, const vec_hosts *hosts,
                         struct error *err) {
    EVP_PKEY *key = EVP_EC_gen("P-256");
    X509 *certificate = X509_new();
    BIO *memory = BIO_new(BIO_s_mem());
    bool made = key && certificate && memory && fill_certificate(certificate, key, hosts) &&
                PEM_write_bio_X509(memory, certificate) &&
                (credentials->certificate = take_text(memory)) &&
                (credentials->ca = strdup(credentials->certificate)) &&
                PEM_write_bio_PrivateKey(memory, key, NULL, NULL, 0, NULL, NULL) &&
                (credentials->key = take_text(memory));
    BIO_free(memory);
    X509_free(certificate);
    EVP_PKEY_free(key);
    return made ? 0
                : error_set(err, -EIO, "OpenSSL could not make a certificate for %s",
                            hosts->at->text);
}

bool credentials_copy(struct credentials *copy, const struct credentials *credentials) {
    return !credentials->key || ((copy->ca = strdup(credentials->ca)) &&
                                 (copy->certificate = strdup(credentials->certificate)) &&
                                 (copy->key = strdup(credentials->key)));
}

void credentials_free(struct credentials *credentials) {
    free(credentials->ca);
    free(credentials->certificate);
    free(credentials->key);
    *credentials = (struct credentials){0};
}

uint64_t certificate_expiry(const char *certificate) {
    BIO *text = BIO_new_mem_buf(certificate, -1);
    X509 *parsed = text ? PEM_read_bio_X509(text, NULL, NULL, NULL) : NULL;
    struct tm parts;
    bool known = parsed && ASN1_TIME_to_tm(X509_get0_notAfter(parsed), &parts) == 1;
    X509_free(parsed);
    BIO_free(text);
    return known ? (uint64_t)timegm(&parts) : 0;
}
