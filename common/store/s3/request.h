/* One request to S3, tried again until it has an answer that counts. Everything here blocks. */
#pragma once

#include "common/store/s3/session.h"

/* A header of dcpd's objects that is new for each write. After a lost reply it shows whose an
 * object is, and it tells apart writes within one second. */
#define S3_TOKEN_HEADER "x-amz-meta-dcpd-token"

struct s3_token {
    char text[17];
};

struct s3_token s3_token_new(void);

struct s3_request {
    const char *operation, *method;
    const char *key;   /* not encoded; NULL for the bucket */
    const char *query; /* encoded, or NULL */
    struct {
        const char *name, *value; /* left out if the value is NULL */
    } headers[3];
    struct span body;
    uint8_t *into; /* NULL, or room for exactly `expected` bytes of the answer's body */
    size_t expected;
    const char *only_while; /* NULL, or a key that must exist before each try */
};

struct s3_response {
    struct buffer body; /* the caller frees it, even after a failure */
    uint64_t size;      /* of the whole object */
    uint64_t modified_ns;
    char etag[128];
    struct s3_token token;
};

/* Fails with -ENOENT for a missing key or upload, -EEXIST for a condition that does not hold,
 * -ENODATA for a range past the end, and -ENOTSUP for what the service does not implement. All
 * other failures are explained as by error_explain(). */
int s3_send(struct s3_session *session, const struct s3_request *request,
            struct s3_response *response);

/* The same, for a caller that needs nothing of the answer. */
int s3_command(struct s3_session *session, const struct s3_request *request);

/* `response` needs no freeing. */
int s3_head(struct s3_session *session, const char *key, struct s3_response *response);

/* The clock and the waiting of the whole store, which a simulation of the service replaces too. */
uint64_t s3_now_ms(void);
void s3_wait(unsigned ms);

/* Appends text as a URL has it. With `as_path`, slashes stay. */
void s3_encode(struct buffer *out, const char *text, bool as_path);

/* Of this process, for its metrics. */
uint64_t s3_request_count(void);
uint64_t s3_retry_count(void);
