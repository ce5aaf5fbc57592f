/* Sends one request to S3, and retries it after transient failures. Sending blocks the caller. */
#pragma once

#include "common/store/s3/session.h"

/* dcpd stores a new random token in this header with each write. After a lost reply, the token
 * shows whether the object came from this writer. It also distinguishes writes made within one
 * second. */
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
        const char *name, *value; /* a header with a NULL value is not sent */
    } headers[3];
    struct span body;
    uint8_t *into; /* NULL, or a buffer for a response body of exactly `expected` bytes */
    size_t expected;
    const char *only_while; /* NULL, or a key that must exist before each attempt */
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

/* Like s3_send(), but discards the response. */
int s3_command(struct s3_session *session, const struct s3_request *request);

/* Sends HeadObject. The response has no body to free. */
int s3_head(struct s3_session *session, const char *key, struct s3_response *response);

/* The S3 store reads the clock, sleeps and starts threads only through these functions, so that the
 * simulated service in the tests can replace them together with s3_send(). */
uint64_t s3_now_ms(void);
void s3_wait(unsigned ms);
/* Calls `run` on a new detached thread, or on this thread if none can be started. */
void s3_run_in_thread(void *(*run)(void *argument), void *argument);

/* Appends the text, percent-encoded. With `as_path`, slashes are not encoded. */
void s3_encode(struct buffer *out, const char *text, bool as_path);

/* These return the totals of this process, for its metrics. */
uint64_t s3_request_count(void);
uint64_t s3_retry_count(void);
