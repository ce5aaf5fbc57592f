/* The daemon's state in Prometheus's text format. */
#pragma once

#include "daemon/job/job.h"

void metrics_text_write(struct jobs *jobs, struct buffer *out);
