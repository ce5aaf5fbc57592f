#include "common/source/json.h"

#include "common/source/files.h"

#define JSON_MAX GIB

static void add_standard(struct span text, struct buffer *out) {
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    size_t copied = 0;
    bool quoted = false;
    for (size_t at = 0; at < text.size; at++) {
        quoted ^= text.data[at] == '"';
        at += quoted && text.data[at] == '\\';
        for (size_t i = 0; !quoted && i < COUNT_OF(words); i++) {
            if (at >= copied && span_starts_with(span_from(text, at), span_of(words[i]))) {
                buffer_add(out, text.data + copied, at - copied);
                buffer_print(out, "null");
                copied = at + strlen(words[i]);
            }
        }
    }
    buffer_add(out, text.data + copied, text.size - copied);
}

static int parse(struct span text, json_t **out, struct error *err) {
    if (text_require_utf8(&text, err) < 0)
        return error_code(err);
    struct buffer standard = {0};
    add_standard(text, &standard);
    json_error_t fault;
    json_t *document = json_loadb(buffer_text(&standard), standard.count,
                                  JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &fault);
    int r = 0;
    if (standard.failed)
        r = error_memory(err);
    else if (!document)
        r = error_set(err, -EBADMSG, "it is not valid JSON (line %d: %s); restore the file",
                      fault.line, show_text(span_of(fault.text)).text);
    else if (!json_is_object(document))
        r = error_set(err, -EBADMSG, "it is not a JSON object; restore the file");
    buffer_free(&standard);
    if (r < 0)
        json_decref(document);
    else
        *out = document;
    return r;
}

int json_read_file(struct store *store, const char *name, json_t **out, struct error *err) {
    struct buffer bytes = {0};
    int r = source_read_whole(store, name, JSON_MAX, &bytes, NULL, err);
    if (r == 0 && parse(buffer_span(&bytes), out, err) < 0)
        r = source_prefix_error(store, name, err);
    buffer_free(&bytes);
    return r;
}
