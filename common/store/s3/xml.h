/* Extracts text from S3's XML responses, with the parser of AWS's library. */
#pragma once

#include "common/base/vec.h"

/* Appends the NUL-terminated text of every `name` element directly under the root. If `inner` is
 * given, appends the text of the `inner` elements within those instead. Returns false if the
 * document is malformed or memory runs out. */
bool xml_find_all(struct span document, const char *name, const char *inner, struct blobs *found);

/* Copies the text of the first `name` element under the root, truncated to fit, or "" if there is
 * none. */
void xml_find(struct span document, const char *name, char *text, size_t size);
