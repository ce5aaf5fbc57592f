#include "common/export/config.h"

/* Returns the length up to the first of the characters in `ends` that is outside of strings and
 * brackets. */
static size_t length_until(struct span text, const char *ends) {
    size_t at = 0, depth = 0;
    for (bool quoted = false; at < text.size; at++) {
        uint8_t byte = text.data[at];
        if (!quoted && !depth && strchr(ends, byte))
            break;
        quoted ^= byte == '"';
        at += quoted && byte == '\\';
        depth += !quoted && (byte == '{' || byte == '[');
        depth -= !quoted && (byte == '}' || byte == ']');
    }
    return MIN(at, text.size);
}

static struct span trimmed(struct span text) {
    while (text.size && *text.data <= ' ')
        text = span_from(text, 1);
    while (text.size && text.data[text.size - 1] <= ' ')
        text.size--;
    return text;
}

static void add_between(struct buffer *out, const uint8_t *begin, const uint8_t *end) {
    buffer_add(out, begin, (size_t)(end - begin));
}

static bool is(struct span key, const char *quoted) {
    return span_equal(key, span_of(quoted));
}

static void add_value(struct span key, struct span value, const struct config_changes *changes,
                      struct buffer *out) {
    bool is_float = span_starts_with(value, span_of("\"float")) || is(value, "\"bfloat16\"");
    if (changes->dtype && is_float && (is(key, "\"dtype\"") || is(key, "\"torch_dtype\"")))
        buffer_print(out, "\"%s\"", changes->dtype);
    else if (span_starts_with(value, span_of("{")) && !is(key, "\"quantization_config\""))
        config_rewrite(value, changes, out);
    else
        buffer_add(out, value.data, value.size);
}

void config_rewrite(struct span text, const struct config_changes *changes, struct buffer *out) {
    struct span rest = span_from(text, MIN(length_until(text, "{") + 1, text.size));
    const uint8_t *copied = rest.data;
    add_between(out, text.data, copied);
    for (bool first = true;;) {
        struct span member = {rest.data, length_until(rest, ",}")};
        size_t colon = length_until(member, ":");
        if (colon == member.size || member.size == rest.size)
            break;
        struct span key = trimmed((struct span){member.data, colon});
        struct span value = trimmed(span_from(member, colon + 1));
        if (!is(key, "\"transformers_weights\"") &&
            !(changes->drop_quantization && is(key, "\"quantization_config\""))) {
            add_between(out, first ? member.data : copied, value.data);
            add_value(key, value, changes, out);
            first = false;
        }
        copied = value.data + value.size;
        if (rest.data[member.size] == '}')
            break;
        rest = span_from(rest, member.size + 1);
    }
    add_between(out, copied, text.data + text.size);
}
