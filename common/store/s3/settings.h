/* Finds the region, endpoint and credentials that AWS's tools would find in a client's environment.
 * AWS's libraries read only the environment of their own process, so the search runs in a
 * short-lived child process that is started with the client's variables. */
#pragma once

#include "common/base/vec.h"

/* The strings point into `text`. A string is empty if nothing sets it. */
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

/* If the arguments are those of the child process, does the child's work and exits. Otherwise it
 * returns at once. */
void aws_settings_run_child(int argc, char **argv);

/* Returns the value of a variable in an environment as aws_settings_find() takes it, or NULL. */
const char *environment_get(struct span environment, const char *name);
