/* Resuming from a root: dcp_resume() and its parts. */
#pragma once

#include "client/lib/client.h"

/* Comes before each save to the root, on every rank. A job that opened the root as a reader claims
 * it now, and its resume takes effect there. */
int resume_start_writing(dcp_client *client);
