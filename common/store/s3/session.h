/* The connections and credentials for one bucket and one client's environment. AWS's library signs
 * requests, and spreads them over the service's addresses. */
#pragma once

#include <aws/s3/s3_client.h>

#include "common/base/vec.h"

struct s3_session;

/* Shares one that has the same bucket and AWS variables. NULL if memory runs out. These two do not
 * block. `environment` is as for aws_settings_find(). */
struct s3_session *s3_session_get(struct span bucket, struct span environment);
struct s3_session *s3_session_ref(struct s3_session *session);
void s3_session_unref(struct s3_session *session);

const char *s3_session_bucket(const struct s3_session *session);

/* How long a request is tried, by the client's DCPD_TIMEOUT. */
uint64_t s3_session_timeout_ms(const struct s3_session *session);

/* What is known of the service. */
struct s3_knowledge {
    _Atomic bool reachable;       /* it has answered */
    _Atomic bool authorized;      /* and has accepted credentials */
    _Atomic uint64_t given_up_ms; /* when a request was last given up, or 0 */
    _Atomic enum {
        CONDITIONS_UNKNOWN,
        CONDITIONS_HONOURED,
        CONDITIONS_IGNORED
    } conditions;
};

struct s3_knowledge *s3_session_knowledge(struct s3_session *session);

/* All that one try of a request needs. */
struct s3_route {
    struct aws_s3_client *client;
    struct aws_credentials *credentials;
    char endpoint[320], region[64];
    bool bucket_in_path;
    uint64_t generation; /* of the credentials */
};

/* Finds or renews the credentials if that is due, which blocks. On success, end with
 * s3_route_free(). A failure is explained as by error_explain(). */
int s3_session_route(struct s3_session *session, struct s3_route *route);
void s3_route_free(struct s3_route *route);

/* The service has found that route's credentials expired. */
void s3_session_expire(struct s3_session *session, const struct s3_route *route);

/* Takes the bucket's region, and returns true, unless the client has named one or it is the same.
 */
bool s3_session_move(struct s3_session *session, const struct s3_route *route, const char *region);
