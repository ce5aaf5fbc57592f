#include "common/tensor/path.h"

#include <inttypes.h>

/* Positions are limited because a reader pads a list up to its highest position. */
enum {
    MAX_POSITION = 100000000
};

void path_append(struct buffer *path, const struct key *key) {
    uint8_t kind = (uint8_t)key->kind;
    buffer_add(path, &kind, 1);
    if (key->kind == KEY_NAME) {
        uint32_t size = (uint32_t)key->name.size;
        buffer_add(path, &size, sizeof size);
        buffer_add(path, key->name.data, size);
    } else {
        buffer_add(path, &key->number, sizeof key->number);
    }
}

bool path_next(struct span *rest, struct key *key) {
    if (!rest->size || rest->data[0] < KEY_NAME || rest->data[0] > KEY_RANK)
        return false;
    *key = (struct key){.kind = rest->data[0]};
    uint32_t size = 0;
    size_t used = 1 + (key->kind == KEY_NAME ? sizeof size : sizeof key->number);
    if (rest->size < used)
        return false;
    if (key->kind == KEY_NAME) {
        memcpy(&size, rest->data + 1, sizeof size);
        if (rest->size - used < size)
            return false;
        key->name = (struct span){rest->data + used, size};
    } else {
        memcpy(&key->number, rest->data + 1, sizeof key->number);
    }
    rest->data += used + size;
    rest->size -= used + size;
    return true;
}

int path_check(struct span path, struct error *err) {
    struct span rest = path;
    struct key key;
    unsigned depth = 0;
    for (; path_next(&rest, &key); depth++) {
        if (key.kind == KEY_NAME && !is_utf8(key.name))
            return error_set(err, -EINVAL, "the key '%s' is not valid UTF-8", show_path(path).text);
        if (key.kind >= KEY_LIST && (key.number < 0 || key.number > MAX_POSITION || depth == 0))
            return error_set(err, -EINVAL,
                             "'%s': a state is a mapping, and positions within it run from 0 to %d",
                             show_path(path).text, MAX_POSITION);
    }
    if (rest.size || depth == 0)
        return error_set(err, -EINVAL, "a key path is empty or malformed");
    if (depth > MAX_DEPTH)
        return error_set(err, -EINVAL, "'%s' is nested more than %d deep", show_path(path).text,
                         MAX_DEPTH);
    return 0;
}

bool path_is_rank_local(struct span path) {
    struct key key;
    while (path_next(&path, &key))
        if (key.kind == KEY_RANK)
            return true;
    return false;
}

void name_unwrapped(struct span name, struct buffer *out) {
    static const char *const wrappers[] = {"_orig_mod.", "_checkpoint_wrapped_module.",
                                           "_fsdp_wrapped_module."};
    while (name.size) {
        const uint8_t *dot = memchr(name.data, '.', name.size);
        struct span level = {name.data, dot ? (size_t)(dot + 1 - name.data) : name.size};
        bool wrapper = false;
        for (size_t i = 0; i < COUNT_OF(wrappers); i++)
            wrapper |= span_equal(level, span_of(wrappers[i]));
        if (!wrapper)
            buffer_add(out, level.data, level.size);
        name = span_from(name, level.size);
    }
}

void path_dotted(struct span path, struct buffer *out) {
    struct key key;
    for (bool first = true; path_next(&path, &key); first = false) {
        buffer_add(out, ".", !first);
        if (key.kind == KEY_NAME)
            buffer_add(out, key.name.data, key.name.size);
        else
            buffer_print(out, "%" PRId64, key.number);
    }
}

struct shown show_path(struct span path) {
    struct buffer name = {0};
    path_dotted(path, &name);
    struct shown shown = show_text(buffer_span(&name));
    buffer_free(&name);
    return shown;
}

void path_list(struct span path, struct buffer *out) {
    struct buffer name = {0};
    path_dotted(path, &name);
    buffer_add_escaped(out, buffer_span(&name));
    buffer_add(out, "", 1);
    out->failed |= name.failed;
    buffer_free(&name);
}
