/* A session holds the connections and credentials for one bucket and one client's environment.
 * AWS's library signs requests, and spreads them over the service's addresses. */
#pragma once

#include <aws/s3/s3_client.h>

#include "common/base/vec.h"

struct s3_session;

/* Returns a reference to the session for this bucket and these AWS variables, creating it if
 * necessary, or NULL if memory runs out. `environment` is as for aws_settings_find(). Getting and
 * releasing a reference does not block. */
struct s3_session *s3_session_get(struct span bucket, struct span environment);
struct s3_session *s3_session_ref(struct s3_session *session);
void s3_session_unref(struct s3_session *session);

const char *s3_session_bucket(const struct s3_session *session);

/* Returns the client's DCPD_TIMEOUT, which limits how long a request is retried. */
uint64_t s3_session_timeout_ms(const struct s3_session *session);

/* What the session has learned about the service from its responses. */
struct s3_service_state {
    _Atomic bool reachable;       /* the service has answered a request */
    _Atomic bool authorized;      /* the service has accepted the credentials */
    _Atomic uint64_t given_up_ms; /* when a request was last given up, or 0 */
    _Atomic enum {
        CONDITIONS_UNKNOWN,
        CONDITIONS_HONOURED,
        CONDITIONS_IGNORED
    } conditions;
};

struct s3_service_state *s3_session_service_state(struct s3_session *session);

/* The client, endpoint and credentials for one attempt at a request. */
struct s3_route {
    struct aws_s3_client *client;
    struct aws_credentials *credentials;
    char endpoint[320], region[64];
    bool bucket_in_path;
    uint64_t generation; /* counts the renewals of the credentials */
};

/* Finds or renews the credentials if that is due, which blocks. On success, the caller frees the
 * route with s3_route_free(). A failure is explained as by error_explain(). */
int s3_session_route(struct s3_session *session, struct s3_route *route);
void s3_route_free(struct s3_route *route);

/* Notes that the service has rejected the route's credentials as expired, so that the next route
 * renews them. */
void s3_session_expire(struct s3_session *session, const struct s3_route *route);

/* Switches the session to the region that the service has named, and returns true. Returns false if
 * the client has set a region itself, or if the route already uses that region. */
bool s3_session_follow_region(struct s3_session *session, const struct s3_route *route,
                              const char *region);
