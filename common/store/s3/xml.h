/* Picking text out of S3's answers, with the parser of AWS's library. */
#pragma once

#include "common/base/vec.h"

/* Appends, each with a NUL, the text of the root's children that have this `name`; or with an
 * `inner` name, of their children that have that. False if the document is malformed or memory runs
 * out. */
bool xml_find_all(struct span document, const char *name, const char *inner, struct blobs *found);

/* The first such child's text, cut to fit; or "". */
void xml_find(struct span document, const char *name, char *text, size_t size);
