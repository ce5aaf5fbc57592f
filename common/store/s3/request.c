#include "common/store/s3/request.h"

#include <aws/auth/signing_config.h>
#include <aws/common/date_time.h>
#include <aws/common/uri.h>
#include <aws/http/request_response.h>
#include <aws/io/tls_channel_handler.h>
#include <inttypes.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/machine.h"
#include "common/base/text.h"
#include "common/store/s3/xml.h"

enum {
    FIRST_PAUSE_MS = 50,
    LONGEST_PAUSE_MS = 5000,
    /* An endpoint that has never answered is more likely wrong than down. */
    UNREACHABLE_TIMEOUT_MS = 3000,
    /* For this long after a request was given up, others are not retried, so that the cleanup after
     * a failure does not take another whole timeout. */
    NO_RETRY_AFTER_GIVING_UP_MS = 1000,
    TRY_AGAIN = 1,
};

static _Atomic uint64_t request_count, retry_count;

uint64_t s3_request_count(void) {
    return request_count;
}

uint64_t s3_retry_count(void) {
    return retry_count;
}

uint64_t s3_now_ms(void) {
    return now_ms();
}

void s3_wait(unsigned ms) {
    usleep(ms * 1000);
}

void s3_run_in_thread(void *(*run)(void *argument), void *argument) {
    pthread_t thread;
    if (thread_start(&thread, run, argument) == 0)
        pthread_detach(thread);
    else
        run(argument);
}

struct s3_token s3_token_new(void) {
    struct s3_token token;
    snprintf(token.text, sizeof token.text, "%016" PRIx64, random_u64());
    return token;
}

void s3_encode(struct buffer *out, const char *text, bool as_path) {
    struct aws_byte_buf encoded;
    struct aws_byte_cursor plain = aws_byte_cursor_from_c_str(text);
    aws_byte_buf_init(&encoded, aws_default_allocator(), 0);
    out->failed |=
        (as_path ? aws_byte_buf_append_encoding_uri_path
                 : aws_byte_buf_append_encoding_uri_param)(&encoded, &plain) != AWS_OP_SUCCESS;
    buffer_add(out, encoded.buffer, encoded.len);
    aws_byte_buf_clean_up(&encoded);
}

/* One attempt at a request. The callbacks fill it in on the library's threads. */
struct attempt {
    const struct s3_request *request;
    struct s3_response *response;
    sem_t ended;
    size_t received;
    int status, library_error;
    char code[64], region[64];
};

static void copy_header(const struct aws_http_headers *headers, const char *name, char *text,
                        size_t size) {
    struct aws_byte_cursor value = {0};
    if (!headers || aws_http_headers_get(headers, aws_byte_cursor_from_c_str(name), &value) != 0)
        value.len = 0;
    snprintf(text, size, "%.*s", (int)value.len, value.len ? (const char *)value.ptr : "");
}

static int on_headers(struct aws_s3_meta_request *meta, const struct aws_http_headers *headers,
                      int status, void *context) {
    (void)meta;
    struct attempt *attempt = context;
    struct s3_response *response = attempt->response;
    char length[32], range[80], date[64];
    attempt->status = status;
    copy_header(headers, "ETag", response->etag, sizeof response->etag);
    copy_header(headers, S3_TOKEN_HEADER, response->token.text, sizeof response->token.text);
    copy_header(headers, "Content-Length", length, sizeof length);
    copy_header(headers, "Content-Range", range, sizeof range);
    copy_header(headers, "Last-Modified", date, sizeof date);
    response->size = strtoull(strchr(range, '/') ? strchr(range, '/') + 1 : length, NULL, 10);
    struct aws_date_time time;
    struct aws_byte_cursor text = aws_byte_cursor_from_c_str(date);
    if (*date && aws_date_time_init_from_str_cursor(&time, &text, AWS_DATE_FORMAT_RFC822) == 0)
        response->modified_ns =
            aws_date_time_as_nanos(&time) + strtoull(response->token.text, NULL, 16) % 1000000000;
    return AWS_OP_SUCCESS;
}

static int on_body(struct aws_s3_meta_request *meta, const struct aws_byte_cursor *body,
                   uint64_t start, void *context) {
    (void)meta;
    (void)start;
    struct attempt *attempt = context;
    const struct s3_request *request = attempt->request;
    if (!request->into)
        buffer_add(&attempt->response->body, body->ptr, body->len);
    else if (attempt->received <= request->expected &&
             body->len <= request->expected - attempt->received)
        memcpy(request->into + attempt->received, body->ptr, body->len);
    attempt->received += body->len;
    return AWS_OP_SUCCESS;
}

/* The library discards the status and body of a response that it considers retryable, so they are
 * derived from its error code. */
static void restore_error_code(struct attempt *attempt) {
    static const struct {
        int library_error, status;
        const char *code;
    } known_errors[] = {
        {AWS_ERROR_S3_INTERNAL_ERROR, 500, "InternalError"},
        {AWS_ERROR_S3_SLOW_DOWN, 503, "SlowDown"},
        {AWS_ERROR_S3_REQUEST_TIMEOUT, 400, "RequestTimeout"},
        {AWS_ERROR_S3_REQUEST_TIME_TOO_SKEWED, 403, "RequestTimeTooSkewed"},
    };
    for (size_t i = 0; !*attempt->code && i < COUNT_OF(known_errors); i++)
        if (attempt->library_error == known_errors[i].library_error) {
            attempt->status = known_errors[i].status;
            snprintf(attempt->code, sizeof attempt->code, "%s", known_errors[i].code);
        }
}

static void on_finish(struct aws_s3_meta_request *meta,
                      const struct aws_s3_meta_request_result *result, void *context) {
    (void)meta;
    struct attempt *attempt = context;
    attempt->library_error = result->error_code;
    attempt->status = result->response_status ? result->response_status : attempt->status;
    const struct aws_byte_buf *body = result->error_response_body;
    struct span document = body ? (struct span){body->buffer, body->len} : (struct span){0};
    xml_find(document, "Code", attempt->code, sizeof attempt->code);
    restore_error_code(attempt);
    copy_header(result->error_response_headers, "x-amz-bucket-region", attempt->region,
                sizeof attempt->region);
    if (!*attempt->region)
        xml_find(document, "Region", attempt->region, sizeof attempt->region);
}

static void on_shutdown(void *context) {
    sem_post(&((struct attempt *)context)->ended);
}

static bool add_header(struct aws_http_message *message, const char *name, const char *value) {
    struct aws_http_header header = {.name = aws_byte_cursor_from_c_str(name),
                                     .value = aws_byte_cursor_from_c_str(value)};
    return aws_http_message_add_header(message, header) == AWS_OP_SUCCESS;
}

static struct aws_http_message *new_message(const struct s3_session *session,
                                            const struct s3_route *route,
                                            const struct s3_request *request) {
    struct buffer path = {0};
    if (route->bucket_in_path)
        buffer_print(&path, "/%s", s3_session_bucket(session));
    buffer_print(&path, "%s", request->key || !route->bucket_in_path ? "/" : "");
    s3_encode(&path, request->key ? request->key : "", true);
    buffer_print(&path, "%s%s", request->query ? "?" : "", request->query ? request->query : "");
    char length[24];
    snprintf(length, sizeof length, "%zu", request->body.size);
    struct aws_http_message *message = aws_http_message_new_request(aws_default_allocator());
    bool ok =
        message && !path.failed &&
        aws_http_message_set_request_method(message, aws_byte_cursor_from_c_str(request->method)) ==
            0 &&
        aws_http_message_set_request_path(message,
                                          aws_byte_cursor_from_array(path.at, path.count)) == 0 &&
        add_header(message, "Host", strstr(route->endpoint, "://") + 3) &&
        (*request->method != 'P' || add_header(message, "Content-Length", length));
    for (size_t i = 0; ok && i < COUNT_OF(request->headers); i++)
        ok = !request->headers[i].value ||
             add_header(message, request->headers[i].name, request->headers[i].value);
    buffer_free(&path);
    return ok ? message : aws_http_message_release(message);
}

static void send_attempt(const struct s3_session *session, const struct s3_route *route,
                         struct attempt *attempt) {
    const struct s3_request *request = attempt->request;
    struct aws_byte_cursor url = aws_byte_cursor_from_c_str(route->endpoint);
    struct aws_uri endpoint = {0};
    struct aws_signing_config_aws signing = {
        .config_type = AWS_SIGNING_CONFIG_AWS,
        .algorithm = AWS_SIGNING_ALGORITHM_V4,
        .region = aws_byte_cursor_from_c_str(route->region),
        .service = aws_byte_cursor_from_c_str("s3"),
        .signed_body_header = AWS_SBHT_X_AMZ_CONTENT_SHA256,
        .signed_body_value = g_aws_signed_body_value_unsigned_payload,
        .credentials = route->credentials,
    };
    struct aws_s3_meta_request_options options = {
        .type = AWS_S3_META_REQUEST_TYPE_DEFAULT,
        .operation_name = aws_byte_cursor_from_c_str(request->operation),
        .signing_config = &signing,
        .message = new_message(session, route, request),
        .request_body = aws_byte_cursor_from_array(request->body.size ? request->body.data : NULL,
                                                   request->body.size),
        .endpoint = &endpoint,
        .user_data = attempt,
        .headers_callback = on_headers,
        .body_callback = on_body,
        .finish_callback = on_finish,
        .shutdown_callback = on_shutdown,
    };
    sem_init(&attempt->ended, 0, 0);
    struct aws_s3_meta_request *meta =
        options.message && aws_uri_init_parse(&endpoint, aws_default_allocator(), &url) == 0
            ? aws_s3_client_make_meta_request(route->client, &options)
            : NULL;
    if (meta) {
        aws_s3_meta_request_release(meta);
        while (sem_wait(&attempt->ended) < 0)
            continue;
    } else {
        attempt->library_error = aws_last_error() ? aws_last_error() : AWS_ERROR_UNKNOWN;
    }
    sem_destroy(&attempt->ended);
    aws_uri_clean_up(&endpoint);
    aws_http_message_release(options.message);
    request_count++;
}

static bool is_one_of(const char *code, const char *const *codes) {
    for (; *codes; codes++)
        if (strcmp(code, *codes) == 0)
            return true;
    return false;
}

#define IS_ONE_OF(code, ...) is_one_of(code, (const char *const[]){__VA_ARGS__, NULL})

/* What the earlier attempts at one request have done. */
struct history {
    uint64_t first_sent_ms;
    bool explained; /* has asked why a HEAD failed */
    bool renewed;   /* has met expired credentials */
};

/* Returns TRY_AGAIN for a transient failure, and otherwise a negative errno. With TRY_AGAIN, *code
 * is the explained error to report if the retries run out. */
static int classify_failure(struct s3_session *session, const struct s3_route *route,
                            const struct attempt *attempt, struct history *history, int *code) {
    const char *bucket = s3_session_bucket(session), *name = attempt->code;
    struct shown shown = show_text(span_of(name));
    int status = attempt->status;
    if (status < 300 || status >= 500 || status == 408 || status == 429 ||
        IS_ONE_OF(name, "RequestTimeout", "ConditionalRequestConflict", "OperationAborted",
                  "IncompleteBody")) {
        if (status == 501)
            return -ENOTSUP;
        if (status < 300 && !*name)
            *code =
                error_explain(-ECOMM, "%s did not answer (%s); check the network and %s",
                              route->endpoint, aws_error_str(attempt->library_error),
                              aws_error_code_is_tls(attempt->library_error) ? "AWS_CA_BUNDLE"
                                                                            : "AWS_ENDPOINT_URL");
        else
            *code = error_explain(-ECOMM, "%s kept failing, with %d %s", route->endpoint, status,
                                  shown.text);
        return TRY_AGAIN;
    }
    if (IS_ONE_OF(name, "ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired")) {
        s3_session_expire(session, route);
        *code =
            error_explain(-EKEYEXPIRED, "the AWS credentials have expired, and no new ones were "
                                        "found; use a profile or a role, which can be renewed");
        /* A job that has been working waits for new credentials. A new one looks for them once. */
        bool retry = s3_session_service_state(session)->authorized || !history->renewed;
        history->renewed = true;
        return retry ? TRY_AGAIN : *code;
    }
    if (status == 301 || status == 307 ||
        IS_ONE_OF(name, "AuthorizationHeaderMalformed", "InvalidRegion",
                  "IllegalLocationConstraintException")) {
        *code = error_explain(-EREMOTE,
                              "the bucket %s is in the region '%s', not in %s; set AWS_REGION",
                              bucket, show_text(span_of(attempt->region)).text, route->region);
        return s3_session_follow_region(session, route, attempt->region) ? TRY_AGAIN : *code;
    }
    if (IS_ONE_OF(name, "NoSuchBucket"))
        return error_explain(-ENXIO, "%s has no bucket %s; create it, or correct the URL",
                             route->endpoint, bucket);
    if (IS_ONE_OF(name, "InvalidAccessKeyId"))
        return error_explain(
            -EKEYREJECTED,
            "%s does not know the access key; check AWS_ACCESS_KEY_ID or AWS_PROFILE",
            route->endpoint);
    if (IS_ONE_OF(name, "SignatureDoesNotMatch"))
        return error_explain(
            -EKEYREJECTED,
            "%s finds the secret key wrong; check AWS_SECRET_ACCESS_KEY or AWS_PROFILE",
            route->endpoint);
    if (status == 404 || status == 412 || status == 416)
        return status == 404 ? -ENOENT : status == 412 ? -EEXIST : -ENODATA;
    return error_explain(status == 403 ? -EACCES : -EPROTO, "%s refused %s with %d %s%s",
                         route->endpoint, attempt->request->operation, status, shown.text,
                         IS_ONE_OF(name, "RequestTimeTooSkewed") ? "; set this node's clock"
                         : status == 403 ? "; check the permissions on the bucket"
                                         : "");
}

/* The response to a HEAD has no body that says why it failed, so a listing is requested to get the
 * reason. */
static int explain_head(struct s3_session *session) {
    return s3_command(
        session, &(struct s3_request){"ListObjectsV2", "GET", .query = "list-type=2&max-keys=1"});
}

static int try_once(struct s3_session *session, const struct s3_request *request,
                    struct s3_response *response, struct history *history, int *code) {
    struct s3_service_state *service = s3_session_service_state(session);
    struct s3_route route;
    int r = s3_session_route(session, &route);
    if (r < 0) {
        *code = r;
        return service->authorized ? TRY_AGAIN : r;
    }
    struct attempt attempt = {.request = request, .response = response};
    buffer_free(&response->body);
    *response = (struct s3_response){0};
    history->first_sent_ms = history->first_sent_ms ? history->first_sent_ms : now_ms();
    send_attempt(session, &route, &attempt);
    if (attempt.status)
        service->reachable = true;
    bool lacks_reason = strcmp(request->method, "HEAD") == 0 &&
                        (attempt.status == 301 || attempt.status == 400 || attempt.status == 403);
    if (lacks_reason && !history->explained) {
        history->explained = true;
        r = explain_head(session);
        *code = -ECOMM;
        r = r < 0 && r != -EACCES ? r : TRY_AGAIN;
    } else if (attempt.library_error) {
        r = classify_failure(session, &route, &attempt, history, code);
    } else if (request->into && attempt.received != request->expected) {
        r = attempt.received < request->expected
                ? -ENODATA
                : error_explain(-EPROTO, "%s ignores ranges", route.endpoint);
    } else {
        service->authorized = true;
        r = response->body.failed ? -ENOMEM : 0;
    }
    s3_route_free(&route);
    return r;
}

int s3_send(struct s3_session *session, const struct s3_request *request,
            struct s3_response *response) {
    uint64_t started = now_ms(), pause_ms = FIRST_PAUSE_MS;
    struct history history = {0};
    struct s3_service_state *service = s3_session_service_state(session);
    bool just_gave_up =
        service->given_up_ms && service->given_up_ms + NO_RETRY_AFTER_GIVING_UP_MS > started;
    *response = (struct s3_response){0};
    if (just_gave_up && !service->reachable)
        return error_explain(-ECOMM, "the endpoint did not answer; check the network, "
                                     "AWS_ENDPOINT_URL and AWS_CA_BUNDLE");
    for (;; pause_ms = MIN(2 * pause_ms, LONGEST_PAUSE_MS)) {
        struct s3_response condition;
        int code = 0,
            r = request->only_while ? s3_head(session, request->only_while, &condition) : 0;
        if (r < 0 || (r = try_once(session, request, response, &history, &code)) != TRY_AGAIN)
            return r;
        /* The retries end before the round's own deadline, so that the round's error names the
         * cause. */
        uint64_t retry_limit_ms = s3_session_timeout_ms(session) * 3 / 4;
        /* Finding the credentials may have taken seconds. */
        if (!service->reachable)
            retry_limit_ms =
                MIN(retry_limit_ms, history.first_sent_ms - started + UNREACHABLE_TIMEOUT_MS);
        if (just_gave_up || now_ms() + pause_ms > started + retry_limit_ms) {
            service->given_up_ms = now_ms();
            return code;
        }
        retry_count++;
        usleep((useconds_t)(pause_ms * 500 + random_u64() % (pause_ms * 500)));
    }
}

int s3_command(struct s3_session *session, const struct s3_request *request) {
    struct s3_response response;
    int r = s3_send(session, request, &response);
    buffer_free(&response.body);
    return r;
}

int s3_head(struct s3_session *session, const char *key, struct s3_response *response) {
    int r = s3_send(session, &(struct s3_request){"HeadObject", "HEAD", .key = key}, response);
    buffer_free(&response->body);
    return r;
}
