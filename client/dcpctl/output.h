/* Aligned tables for people, and JSON for scripts. */
#pragma once

#include <jansson.h>

#include "common/base/text.h"

struct table {
    size_t columns;
    struct blobs cells;
};

void table_cell(struct table *table, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* A cell of text from outside, with control characters escaped. */
void table_text(struct table *table, struct span text);
/* Prints and frees. */
void table_print(struct table *table);

/* Text that is not valid UTF-8 is escaped. */
json_t *json_text(struct span text);
/* Prints and frees. */
int json_print(json_t *document, struct error *err);
