/* Lists the steps that a resume may load, newest first. */
#pragma once

#include "common/base/error.h"
#include "proto/job.pb-c.h"

/* `joined` has each member's report, by position; the first lists what is on storage. With a `step`
 * of -1, every step is offered. The caller frees *out. */
int offers_make(Pb__Report *const *joined, size_t count, int64_t step, Pb__Offers **out,
                struct error *err);
