/* Aligned tables for people, and JSON for scripts. */
#pragma once

#include <jansson.h>

#include "common/base/text.h"

struct table {
    size_t columns;
    struct blobs cells;
};

/* With a row of titles. */
#define TABLE(...) table_new((const char *const[]){__VA_ARGS__, NULL})
struct table table_new(const char *const *titles);

/* A dash if it is negative. */
void table_number(struct table *table, int64_t number);
void table_cell(struct table *table, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* A cell of text from outside, with control characters escaped. */
void table_text(struct table *table, struct span text);
/* Prints and frees. */
void table_print(struct table *table);

/* Prints a line that ends in text from outside. */
void print_escaped(const char *start, struct span text);

/* Of a Unix time; empty for 0. */
struct shown show_date(uint64_t ms);

/* Text that is not valid UTF-8 is escaped. */
json_t *json_text(struct span text);
/* Prints and frees. */
int json_print(json_t *document, struct error *err);
