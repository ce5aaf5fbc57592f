/* Aligned tables for people, and JSON for scripts. */
#pragma once

#include <jansson.h>

#include "common/base/text.h"

struct table {
    size_t columns;
    struct blobs cells;
};

/* Creates a table with a row of titles. */
#define TABLE(...) table_new((const char *const[]){__VA_ARGS__, NULL})
struct table table_new(const char *const *titles);

/* Adds a cell with the number, or with a dash if the number is negative. */
void table_number(struct table *table, int64_t number);
void table_cell(struct table *table, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Adds a cell of untrusted text, with control characters escaped. */
void table_text(struct table *table, struct span text);
/* Prints the table and frees it. */
void table_print(struct table *table);

/* Prints a line that ends in untrusted text, with control characters escaped. */
void print_escaped(const char *start, struct span text);

/* Formats a Unix time in milliseconds. The text is empty for 0. */
struct shown show_date(uint64_t ms);

/* Text that is not valid UTF-8 is escaped. */
json_t *json_text(struct span text);
/* Prints the document and frees it. */
int json_print(json_t *document, struct error *err);
