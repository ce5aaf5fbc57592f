/* What all of libdcp's entry points share. */
#pragma once

#include "common/base/error.h"
#include "common/base/util.h"
#include "dcp.h"

/* The calling thread's, which dcp_last_error() shows. */
struct error *last_error(void);

/* A time from the environment, or `fallback_ms`. */
int setting_duration(const char *variable, uint64_t fallback_ms, uint64_t *ms, struct error *err);
