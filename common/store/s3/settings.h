/* The region, endpoint and credentials that AWS's tools would find in a client's environment. AWS's
 * libraries read those only from their own process's, so they run in a short-lived child that has
 * the client's. */
#pragma once

#include "common/base/vec.h"

/* Each is empty if nothing sets it. They point into `text`. */
struct aws_settings {
    const char *region, *endpoint, *ca_bundle;
    const char *key_id, *secret, *token;
    uint64_t expiry; /* Unix time, or UINT64_MAX */
    struct buffer text;
};

/* `environment` is the client's working folder and its variables, each with a NUL. Blocks. A
 * failure is explained as by error_explain(). `settings` needs aws_settings_free() even then. */
int aws_settings_find(struct span environment, struct aws_settings *settings);
void aws_settings_free(struct aws_settings *settings);

/* The child. It exits, unless these are not its arguments. */
void aws_settings_serve(int argc, char **argv);

/* The value of a variable in such an environment, or NULL. */
const char *environment_get(struct span environment, const char *name);
