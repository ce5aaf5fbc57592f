/* A store for a prefix in an S3 bucket. docs/architecture.md maps its operations to S3 requests. */
#pragma once

#include "common/store/store.h"

/* Enables URLs in store_from_message(). main() must call this first: if the arguments are those of
 * the child process that finds a client's credentials, it does that work and exits. */
void s3_start(int argc, char **argv);

/* Returns whether the service honours conditional writes. The answer is known only after the store
 * has made a put_if_absent(). */
bool s3_honours_conditions(const struct store *store);
