/* What all of libdcp's entry points share. */
#pragma once

#include "common/base/error.h"
#include "common/base/util.h"
#include "dcp.h"

/* Returns the calling thread's error, which dcp_last_error() shows. */
struct error *last_error(void);

/* Reads a duration from an environment variable, or gives `fallback_ms` if the variable is
 * unset. */
int setting_duration(const char *variable, uint64_t fallback_ms, uint64_t *ms, struct error *err);
