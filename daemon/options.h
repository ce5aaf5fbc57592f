/* The daemon's settings: flags over environment over defaults. */
#pragma once

#include "common/base/error.h"
#include "common/base/vec.h"

struct options {
    VEC(const char *) listen;
    uint64_t memory;
    uint64_t idle_exit_ms; /* for an embedded daemon */
    bool embedded, cuda_worker;
};

/* Returns 0, 1 if it has printed the help or the version, or an error. */
int options_parse(struct options *options, int argc, char **argv, struct error *err);
