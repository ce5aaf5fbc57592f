/* JSON files as people and their tools leave them. */
#pragma once

#include <jansson.h>

#include "common/storage/storage.h"

/* Reads an object from UTF-8 or UTF-16, with or without a byte order mark. Python's NaN and
 * Infinity become null, and every number is a real. The caller owns *out. */
int json_read_file(const struct folder *folder, const char *name, json_t **out, struct error *err);
