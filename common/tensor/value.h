/* The encoding of values; docs/format.md has the table. */
#pragma once

#include "common/base/text.h"

enum value_tag {
    VALUE_NONE = 'N',
    VALUE_FALSE = 'F',
    VALUE_TRUE = 'T',
    VALUE_INT = 'i',
    VALUE_FLOAT = 'f',
    VALUE_STRING = 's',
    VALUE_BYTES = 'b',
    VALUE_LIST = 'l',
    VALUE_TUPLE = 't',
    VALUE_MAPPING = 'd',
    VALUE_TYPED = 'x', /* the name of a type, then one value that encodes the object */
};

/* One value without its children, which follow it. */
struct value_item {
    enum value_tag tag;
    union {
        int64_t integer;
        double real;
        uint64_t count; /* of a container's items or pairs */
    };
    struct span bytes; /* of a string, bytes, or a type's name */
};

void value_append(struct buffer *out, const struct value_item *item);

/* Takes the first item off `rest`. Returns false if the item is malformed. */
bool value_next(struct span *rest, struct value_item *item);

/* Takes a whole value off `rest`, which is known to start with one. */
struct span value_take(struct span *rest);

/* Whether `bytes` are exactly one well-formed value. */
bool value_is_valid(struct span bytes);

bool value_is_empty_mapping(struct span bytes);

/* Formats a valid value as a person would write it, cut short if it is long. */
struct shown show_value(struct span bytes);
