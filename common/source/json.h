/* Reads JSON files, such as a model's index and config. */
#pragma once

#include <jansson.h>

#include "common/store/store.h"

/* Reads an object from UTF-8, with or without a byte order mark. Python's NaN and Infinity become
 * null, and every number is a real. The caller owns *out. */
int json_read_file(struct store *store, const char *name, json_t **out, struct error *err);
