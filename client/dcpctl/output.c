#include "client/dcpctl/output.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

enum {
    MAX_COLUMNS = 16,
    MAX_PADDING = 72
};

void table_cell(struct table *table, const char *format, ...) {
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    blobs_add(&table->cells, span_of(text));
}

struct table table_new(const char *const *titles) {
    struct table table = {0};
    while (titles[table.columns])
        table_cell(&table, "%s", titles[table.columns++]);
    return table;
}

void table_number(struct table *table, int64_t number) {
    if (number < 0)
        table_cell(table, "-");
    else
        table_cell(table, "%" PRId64, number);
}

void table_text(struct table *table, struct span text) {
    buffer_add_escaped(&table->cells.bytes, text);
    blobs_add(&table->cells, (struct span){0});
}

static size_t characters(struct span text) {
    size_t count = 0;
    for (size_t i = 0; i < text.size; i++)
        count += (text.data[i] & 0xc0) != 0x80;
    return count;
}

void table_print(struct table *table) {
    size_t widths[MAX_COLUMNS] = {0}, count = blobs_count(&table->cells);
    for (size_t i = 0; i < count; i++) {
        size_t *width = &widths[i % table->columns];
        *width = MAX(*width, MIN(characters(blobs_get(&table->cells, i)), MAX_PADDING));
    }
    for (size_t i = 0; i < count; i++) {
        struct span cell = blobs_get(&table->cells, i);
        size_t column = i % table->columns, used = MIN(characters(cell), widths[column]);
        fwrite(cell.data, 1, cell.size, stdout);
        if (column + 1 < table->columns)
            printf("%*s", (int)(widths[column] - used + 2), "");
        else
            putchar('\n');
    }
    blobs_free(&table->cells);
}

void print_escaped(const char *start, struct span text) {
    struct buffer escaped = {0};
    buffer_add_escaped(&escaped, text);
    printf("%s%s\n", start, buffer_text(&escaped));
    buffer_free(&escaped);
}

struct shown show_date(uint64_t ms) {
    struct shown shown = {""};
    time_t seconds = (time_t)(ms / 1000);
    struct tm parts;
    if (seconds && gmtime_r(&seconds, &parts))
        strftime(shown.text, sizeof shown.text, "%FT%TZ", &parts);
    return shown;
}

json_t *json_text(struct span text) {
    if (is_utf8(text))
        return json_stringn(text.size ? (const char *)text.data : "", text.size);
    struct buffer escaped = {0};
    buffer_add_escaped(&escaped, text);
    json_t *string = json_string(buffer_text(&escaped));
    buffer_free(&escaped);
    return string;
}

int json_print(json_t *document, struct error *err) {
    if (!document)
        return error_memory(err);
    json_dumpf(document, stdout, JSON_INDENT(2));
    putchar('\n');
    json_decref(document);
    return 0;
}
