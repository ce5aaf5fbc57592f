#include "common/tensor/value.h"

#include <inttypes.h>

#include "common/tensor/path.h"

static bool has_word(enum value_tag tag) {
    return tag != VALUE_NONE && tag != VALUE_FALSE && tag != VALUE_TRUE;
}

static bool has_bytes(enum value_tag tag) {
    return tag == VALUE_STRING || tag == VALUE_BYTES || tag == VALUE_TYPED;
}

static uint64_t child_count(const struct value_item *item) {
    switch (item->tag) {
    case VALUE_LIST:
    case VALUE_TUPLE:
        return item->count;
    case VALUE_MAPPING:
        return item->count > UINT64_MAX / 2 ? UINT64_MAX : 2 * item->count;
    default:
        return item->tag == VALUE_TYPED;
    }
}

void value_append(struct buffer *out, const struct value_item *item) {
    uint8_t tag = (uint8_t)item->tag;
    uint64_t word = has_bytes(item->tag) ? item->bytes.size : item->count;
    buffer_add(out, &tag, 1);
    if (has_word(item->tag))
        buffer_add(out, &word, sizeof word);
    if (has_bytes(item->tag))
        buffer_add(out, item->bytes.data, item->bytes.size);
}

bool value_next(struct span *rest, struct value_item *item) {
    if (!rest->size || !rest->data[0] || !strchr("NFTifsbltdx", rest->data[0]))
        return false;
    *item = (struct value_item){.tag = rest->data[0]};
    size_t used = 1;
    if (has_word(item->tag)) {
        used += sizeof item->count;
        if (rest->size < used)
            return false;
        memcpy(&item->count, rest->data + 1, sizeof item->count);
    }
    if (has_bytes(item->tag)) {
        if (item->count > rest->size - used)
            return false;
        item->bytes = (struct span){rest->data + used, item->count};
        used += item->count;
    }
    rest->data += used;
    rest->size -= used;
    return true;
}

static bool skip(struct span *rest, unsigned depth) {
    struct value_item item;
    if (depth > 2 * MAX_DEPTH || !value_next(rest, &item))
        return false;
    for (uint64_t left = child_count(&item); left; left--)
        if (!skip(rest, depth + 1))
            return false;
    return true;
}

struct span value_take(struct span *rest) {
    struct span value = *rest;
    skip(rest, 0);
    value.size -= rest->size;
    return value;
}

bool value_is_valid(struct span bytes) {
    return skip(&bytes, 0) && !bytes.size;
}

bool value_is_empty_mapping(struct span bytes) {
    struct value_item item;
    return value_next(&bytes, &item) && item.tag == VALUE_MAPPING && item.count == 0;
}

enum {
    SHOWN_LENGTH = 60
};

static void print(struct span *rest, struct buffer *out) {
    struct value_item item;
    if (!value_next(rest, &item))
        return;
    const char *brackets = "()";
    switch (item.tag) {
    case VALUE_NONE:
        buffer_print(out, "None");
        return;
    case VALUE_FALSE:
    case VALUE_TRUE:
        buffer_print(out, item.tag == VALUE_TRUE ? "True" : "False");
        return;
    case VALUE_INT:
        buffer_print(out, "%" PRId64, item.integer);
        return;
    case VALUE_FLOAT:
        buffer_print(out, "%g", item.real);
        return;
    case VALUE_STRING:
        buffer_add(out, "'", 1);
        buffer_add(out, item.bytes.data, MIN(item.bytes.size, SHOWN_LENGTH));
        buffer_add(out, "'", 1);
        return;
    case VALUE_BYTES:
        buffer_print(out, "<%zu bytes>", item.bytes.size);
        return;
    case VALUE_TYPED:
        buffer_add(out, item.bytes.data, MIN(item.bytes.size, SHOWN_LENGTH));
        break;
    case VALUE_LIST:
        brackets = "[]";
        break;
    case VALUE_MAPPING:
        brackets = "{}";
        break;
    case VALUE_TUPLE:
        break;
    }
    buffer_add(out, brackets, 1);
    for (uint64_t i = 0; i < child_count(&item) && out->count <= SHOWN_LENGTH; i++) {
        if (i)
            buffer_print(out, item.tag == VALUE_MAPPING && i % 2 ? ": " : ", ");
        print(rest, out);
    }
    buffer_add(out, brackets + 1, 1);
}

struct shown show_value(struct span bytes) {
    struct buffer text = {0};
    print(&bytes, &text);
    if (text.count > SHOWN_LENGTH) {
        size_t cut = SHOWN_LENGTH;
        while (cut && (text.at[cut] & 0xc0) == 0x80)
            cut--;
        buffer_truncate(&text, cut);
        buffer_print(&text, "...");
    }
    struct shown shown = show_text(buffer_span(&text));
    buffer_free(&text);
    return shown;
}
