#include "common/store/s3/session.h"

#include <aws/auth/credentials.h>
#include <aws/http/connection.h>
#include <aws/io/tls_channel_handler.h>
#include <stdio.h>
#include <time.h>

#include "common/base/machine.h"
#include "common/base/text.h"
#include "common/store/s3/settings.h"

enum {
    IDLE_SESSIONS = 4,
    DEFAULT_TIMEOUT_MS = 600000,
    /* Even credentials without an expiry are read again, since their file may have been replaced.
     */
    RENEWAL_SECONDS = 900,
    FAILED_RENEWAL_SECONDS = 10,
    STALL_SECONDS = 30,
    CONNECT_MS = 10000,
    /* This gives 250 connections, of which only as many are opened as requests need. */
    TARGET_GBPS = 100,
};

struct s3_session {
    unsigned references; /* under sessions_mutex */
    char *bucket;
    struct buffer environment, identity;
    uint64_t timeout_ms;
    struct s3_service_state service;

    pthread_mutex_t mutex;
    struct s3_route route; /* without a client until the first request */
    bool has_own_endpoint, has_own_region;
    uint64_t renew_at, expiry; /* Unix time */
    TAILQ_ENTRY(s3_session) link;
};

static pthread_mutex_t sessions_mutex = PTHREAD_MUTEX_INITIALIZER;
/* The most recently used session comes first. */
static TAILQ_HEAD(, s3_session) sessions = TAILQ_HEAD_INITIALIZER(sessions);

/* A session's identity consists only of what affects its settings. The ranks of a job differ in
 * other variables, and should still share a session. */
static void add_identity(struct buffer *identity, struct span bucket, struct span environment) {
    buffer_add(identity, bucket.data, bucket.size);
    const char *first = (const char *)environment.data, *end = first + environment.size;
    for (const char *at = first; at < end; at += strlen(at) + 1)
        if (at == first || strncmp(at, "AWS_", 4) == 0 || strncmp(at, "HOME=", 5) == 0 ||
            strncmp(at, "DCPD_TIMEOUT=", 13) == 0)
            buffer_print(identity, "\n%s", at);
}

static void session_free(struct s3_session *session) {
    s3_route_free(&session->route);
    buffer_free(&session->environment);
    buffer_free(&session->identity);
    free(session->bucket);
    free(session);
}

static struct s3_session *session_new(struct span bucket, struct span environment) {
    struct s3_session *session = calloc(1, sizeof *session);
    if (!session)
        return NULL;
    pthread_mutex_init(&session->mutex, NULL);
    session->bucket = strndup((const char *)bucket.data, bucket.size);
    buffer_add(&session->environment, environment.data, environment.size);
    add_identity(&session->identity, bucket, environment);
    const char *timeout = environment_get(environment, "DCPD_TIMEOUT");
    struct error ignored;
    if (!timeout || parse_duration(timeout, &session->timeout_ms, &ignored) < 0)
        session->timeout_ms = DEFAULT_TIMEOUT_MS;
    if (session->bucket && !session->environment.failed && !session->identity.failed)
        return session;
    session_free(session);
    return NULL;
}

struct s3_session *s3_session_get(struct span bucket, struct span environment) {
    struct s3_session *session = session_new(bucket, environment), *known, *next;
    if (!session)
        return NULL;
    unsigned idle = 0;
    pthread_mutex_lock(&sessions_mutex);
    TAILQ_FOREACH_SAFE(known, &sessions, link, next) {
        if (span_equal(buffer_span(&known->identity), buffer_span(&session->identity))) {
            TAILQ_REMOVE(&sessions, known, link);
            session_free(session);
            session = known;
        } else if (!known->references && ++idle > IDLE_SESSIONS) {
            TAILQ_REMOVE(&sessions, known, link);
            session_free(known);
        }
    }
    session->references++;
    TAILQ_INSERT_HEAD(&sessions, session, link);
    pthread_mutex_unlock(&sessions_mutex);
    return session;
}

struct s3_session *s3_session_ref(struct s3_session *session) {
    pthread_mutex_lock(&sessions_mutex);
    session->references++;
    pthread_mutex_unlock(&sessions_mutex);
    return session;
}

void s3_session_unref(struct s3_session *session) {
    pthread_mutex_lock(&sessions_mutex);
    session->references--;
    pthread_mutex_unlock(&sessions_mutex);
}

const char *s3_session_bucket(const struct s3_session *session) {
    return session->bucket;
}

uint64_t s3_session_timeout_ms(const struct s3_session *session) {
    return session->timeout_ms;
}

struct s3_service_state *s3_session_service_state(struct s3_session *session) {
    return &session->service;
}

static struct aws_client_bootstrap *bootstrap;

static void start_library(void) {
    aws_s3_library_init(aws_default_allocator());
    struct aws_s3_client_bootstrap_options options = {.event_loop_count =
                                                          (uint16_t)MIN(machine_cpus(), 16)};
    bootstrap = aws_s3_client_bootstrap_default(aws_default_allocator(), &options);
}

static int new_client(struct s3_session *session, const char *ca_bundle) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_library);
    struct aws_allocator *allocator = aws_default_allocator();
    struct aws_tls_ctx_options tls_options;
    aws_tls_ctx_options_init_default_client(&tls_options, allocator);
    bool trusted = !*ca_bundle || aws_tls_ctx_options_override_default_trust_store_from_path(
                                      &tls_options, NULL, ca_bundle) == 0;
    struct aws_tls_ctx *tls = trusted ? aws_tls_client_ctx_new(allocator, &tls_options) : NULL;
    aws_tls_ctx_options_clean_up(&tls_options);
    if (!tls)
        return error_explain(-ECOMM,
                             "the certificates to trust did not load (%s); check AWS_CA_BUNDLE",
                             aws_error_str(aws_last_error()));
    struct aws_tls_connection_options connection;
    aws_tls_connection_options_init_from_ctx(&connection, tls);
    struct aws_signing_config_aws signing = {0};
    struct aws_byte_cursor region = aws_byte_cursor_from_c_str(session->route.region);
    struct aws_credentials_provider *anonymous =
        aws_credentials_provider_new_anonymous(allocator, NULL);
    aws_s3_init_default_signing_config(&signing, region, anonymous);
    uint32_t stall_seconds = (uint32_t)MAX(2, MIN(STALL_SECONDS, session->timeout_ms / 4000));
    struct aws_s3_client_config config = {
        .region = region,
        .client_bootstrap = bootstrap,
        .tls_connection_options = &connection,
        .signing_config = &signing,
        .throughput_target_gbps = TARGET_GBPS,
        .connect_timeout_ms = CONNECT_MS,
        .monitoring_options =
            &(struct aws_http_connection_monitoring_options){
                .minimum_throughput_bytes_per_second = 1,
                .allowable_throughput_failure_interval_seconds = stall_seconds},
        /* s3_send() does the retrying, because it knows the deadline and must check a request's
           `only_while` key before each attempt. */
        .retry_config.retry_mode = AWS_S3_RETRY_MODE_NONE,
    };
    session->route.client = bootstrap && anonymous ? aws_s3_client_new(allocator, &config) : NULL;
    int code = aws_last_error();
    aws_credentials_provider_release(anonymous);
    aws_tls_connection_options_clean_up(&connection);
    aws_tls_ctx_release(tls);
    return session->route.client
               ? 0
               : error_explain(-ECOMM, "the S3 client did not start: %s", aws_error_str(code));
}

/* A bucket whose name cannot be part of a host name goes in the path. A name with a dot would not
 * match AWS's wildcard certificate. */
static void set_region(struct s3_session *session, const char *region) {
    struct s3_route *route = &session->route;
    snprintf(route->region, sizeof route->region, "%s", region);
    if (session->has_own_endpoint)
        return;
    route->bucket_in_path = strpbrk(session->bucket, "._ABCDEFGHIJKLMNOPQRSTUVWXYZ");
    snprintf(route->endpoint, sizeof route->endpoint, "https://%.64s%ss3.%s.amazonaws.com%s",
             route->bucket_in_path ? "" : session->bucket, route->bucket_in_path ? "" : ".",
             route->region, strncmp(region, "cn-", 3) == 0 ? ".cn" : "");
}

static bool is_region(const char *text) {
    return *text &&
           !text[strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_")];
}

static int set_endpoint(struct s3_session *session, const struct aws_settings *settings) {
    const char *url = settings->endpoint;
    size_t size = strlen(url);
    while (size && url[size - 1] == '/')
        size--;
    size_t scheme = strncmp(url, "http://", 7) == 0 ? 7 : strncmp(url, "https://", 8) == 0 ? 8 : 0;
    if (*url && (!scheme || size <= scheme || size >= sizeof session->route.endpoint ||
                 strcspn(url + scheme, "/@?# ") < size - scheme))
        return error_explain(-EDESTADDRREQ, "the endpoint must be https://HOST[:PORT] or "
                                            "http://HOST[:PORT]; check AWS_ENDPOINT_URL");
    if (*settings->region && !is_region(settings->region))
        return error_explain(-EREMOTE, "'%s' is no region; check AWS_REGION",
                             show_text(span_of(settings->region)).text);
    session->has_own_endpoint = session->route.bucket_in_path = *url;
    session->has_own_region = *settings->region;
    snprintf(session->route.endpoint, sizeof session->route.endpoint, "%.*s", (int)size, url);
    set_region(session, session->has_own_region ? settings->region : "us-east-1");
    return 0;
}

/* The caller holds the session's mutex. */
static int renew(struct s3_session *session, uint64_t now) {
    struct aws_settings settings;
    int r = aws_settings_find(buffer_span(&session->environment), &settings);
    if (r == 0 && !session->route.client && (r = set_endpoint(session, &settings)) == 0)
        r = new_client(session, settings.ca_bundle);
    struct aws_credentials *credentials =
        r < 0 ? NULL
              : aws_credentials_new(aws_default_allocator(),
                                    aws_byte_cursor_from_c_str(settings.key_id),
                                    aws_byte_cursor_from_c_str(settings.secret),
                                    aws_byte_cursor_from_c_str(settings.token), UINT64_MAX);
    if (credentials) {
        aws_credentials_release(session->route.credentials);
        session->route.credentials = credentials;
        session->route.generation++;
        session->expiry = settings.expiry;
        session->renew_at =
            now + MAX(1, MIN(RENEWAL_SECONDS, (MAX(settings.expiry, now) - now) / 2));
    }
    aws_settings_free(&settings);
    return r < 0 || credentials ? r : -ENOMEM;
}

int s3_session_route(struct s3_session *session, struct s3_route *route) {
    pthread_mutex_lock(&session->mutex);
    uint64_t now = (uint64_t)time(NULL);
    int r = now >= session->renew_at ? renew(session, now) : 0;
    if (r < 0 && now < session->expiry) {
        session->renew_at = now + FAILED_RENEWAL_SECONDS;
        r = 0;
    }
    if (r == 0) {
        *route = session->route;
        aws_s3_client_acquire(route->client);
        aws_credentials_acquire(route->credentials);
    }
    pthread_mutex_unlock(&session->mutex);
    return r;
}

void s3_route_free(struct s3_route *route) {
    if (route->client)
        aws_s3_client_release(route->client);
    aws_credentials_release(route->credentials);
}

void s3_session_expire(struct s3_session *session, const struct s3_route *route) {
    pthread_mutex_lock(&session->mutex);
    if (session->route.generation == route->generation)
        session->renew_at = session->expiry = 0;
    pthread_mutex_unlock(&session->mutex);
}

bool s3_session_follow_region(struct s3_session *session, const struct s3_route *route,
                              const char *region) {
    pthread_mutex_lock(&session->mutex);
    bool moves =
        !session->has_own_region && is_region(region) && strcmp(region, route->region) != 0;
    if (moves)
        set_region(session, region);
    pthread_mutex_unlock(&session->mutex);
    return moves;
}
