/* The store of a prefix in an S3 bucket. docs/architecture.md says what its operations become. */
#pragma once

#include "common/store/store.h"

/* For main(), before all else: lets store_from_message() open URLs. It exits if these are the
 * arguments of the child that finds a client's credentials. */
void s3_start(int argc, char **argv);

/* For such a store, once it has made a put_if_absent(): whether the service honours conditions. */
bool s3_honours_conditions(const struct store *store);
