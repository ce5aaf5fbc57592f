/* An S3 service in memory, under the real S3 store. It replaces common/store/s3/request.c, and
 * shares the clock, the processes and the faults of the simulated file system. Any request or its
 * reply may be lost, and any request may arrive long after it was sent. */
#pragma once

#include "common/store/store.h"

/* Makes an empty bucket, which replaces the previous one. */
void simulated_s3_begin(bool honours_conditions);
void simulated_s3_end(void);

struct store *simulated_s3_open(void);
