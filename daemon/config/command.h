/* The daemon's command line. */
#pragma once

#include "daemon/config/options.h"

/* Reads flags, variables and the file into zeroed options, which need options_free() in any case.
 * Returns 0, an error, or 1 if it has printed what was asked for and the daemon should exit. */
int command_read(struct options *options, int argc, char **argv, struct error *err);
