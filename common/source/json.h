/* JSON files as people and their tools leave them. */
#pragma once

#include <jansson.h>

#include "common/store/store.h"

/* Reads an object from UTF-8 or UTF-16, with or without a byte order mark. Python's NaN and
 * Infinity become null, and every number is a real. The caller owns *out. */
int json_read_file(struct store *store, const char *name, json_t **out, struct error *err);
