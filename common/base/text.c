#include "common/base/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

struct unit {
    const char *name;
    double factor;
};

/* Digits are read by hand because strtod() follows the host program's locale. */
static bool parse_quantity(const char *text, const struct unit *units, uint64_t *out) {
    double number = 0, divisor = 1;
    bool digits = false, point = false;
    text += strspn(text, " \t");
    for (; isdigit((unsigned char)*text) || (*text == '.' && !point); text++) {
        if (*text == '.') {
            point = true;
            continue;
        }
        number = number * 10 + (*text - '0');
        divisor *= point ? 10 : 1;
        digits = true;
    }
    text += strspn(text, " \t");
    size_t length = strlen(text);
    while (length && isspace((unsigned char)text[length - 1]))
        length--;
    for (; digits && units->name; units++) {
        double value = number * units->factor / divisor;
        if (strlen(units->name) == length && strncasecmp(text, units->name, length) == 0 &&
            value < 0x1p62) {
            *out = (uint64_t)value;
            return true;
        }
    }
    return false;
}

int parse_size(const char *text, uint64_t whole, uint64_t *bytes, struct error *err) {
    const struct unit units[] = {
        {"", 1},         {"b", 1},        {"k", 0x1p10},
        {"kib", 0x1p10}, {"kb", 1e3},     {"m", 0x1p20},
        {"mib", 0x1p20}, {"mb", 1e6},     {"g", 0x1p30},
        {"gb", 1e9},     {"gib", 0x1p30}, {"t", 0x1p40},
        {"tib", 0x1p40}, {"tb", 1e12},    {"%", (double)whole / 100},
        {NULL, 0},
    };
    if (!parse_quantity(text, units, bytes))
        return error_set(err, -EINVAL, "'%s' is not a size; write it like 512M, 64 GiB or 50%%",
                         show_text(span_of(text)).text);
    return 0;
}

int parse_duration(const char *text, uint64_t *ms, struct error *err) {
    static const struct unit units[] = {
        {"", 1e3},       {"ms", 1},       {"s", 1e3},       {"sec", 1e3},    {"seconds", 1e3},
        {"m", 6e4},      {"min", 6e4},    {"minutes", 6e4}, {"second", 1e3}, {"secs", 1e3},
        {"minute", 6e4}, {"mins", 6e4},   {"hour", 36e5},   {"hr", 36e5},    {"d", 864e5},
        {"day", 864e5},  {"days", 864e5}, {"h", 36e5},      {"hours", 36e5}, {NULL, 0},
    };
    if (!parse_quantity(text, units, ms))
        return error_set(err, -EINVAL, "'%s' is not a time; write it like 250ms, 30s or 10min",
                         show_text(span_of(text)).text);
    return 0;
}

struct shown show_size(uint64_t bytes) {
    static const char *const names[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double number = (double)bytes;
    size_t unit = 0;
    for (; number >= 1024; unit++)
        number /= 1024;
    struct shown shown;
    snprintf(shown.text, sizeof shown.text, "%.*f %s", unit > 0, number, names[unit]);
    return shown;
}

struct shown show_numbers(const uint64_t *numbers, size_t count) {
    struct shown shown = {"["};
    size_t used = 1, i = 0;
    for (; i < count && used < sizeof shown.text - 32; i++)
        used += (size_t)snprintf(shown.text + used, sizeof shown.text - used, "%s%" PRIu64,
                                 i ? ", " : "", numbers[i]);
    snprintf(shown.text + used, sizeof shown.text - used, "%s]", i < count ? ", ..." : "");
    return shown;
}

struct shown show_ranks(const uint32_t *ranks, size_t count) {
    struct shown shown;
    size_t used = (size_t)snprintf(shown.text, sizeof shown.text, count == 1 ? "rank" : "ranks");
    size_t first = 0;
    for (size_t last; first < count && used < sizeof shown.text - 32; first = last + 1) {
        for (last = first; last + 1 < count && ranks[last + 1] == ranks[last] + 1;)
            last++;
        used += (size_t)snprintf(shown.text + used, sizeof shown.text - used,
                                 last > first ? "%s %u-%u" : "%s %u", first ? "," : "",
                                 ranks[first], ranks[last]);
    }
    snprintf(shown.text + used, sizeof shown.text - used, "%s", first < count ? ", ..." : "");
    return shown;
}

struct shown show_duration(uint64_t ms) {
    struct shown shown;
    snprintf(shown.text, sizeof shown.text, "%g s", (double)ms / 1000);
    return shown;
}

/* Returns the length of the character at the start of `text`, or 0 if it is malformed. */
static size_t utf8_length(const uint8_t *text, size_t size) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    if (text[0] < 0x80)
        return 1;
    size_t length = text[0] >= 0xf0 ? 4 : text[0] >= 0xe0 ? 3 : 2;
    if (text[0] < 0xc0 || text[0] > 0xf4 || length > size)
        return 0;
    uint32_t point = text[0] & (0x7fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (text[i] & 0x3f);
    }
    bool surrogate = point >= 0xd800 && point < 0xe000;
    return point < least[length] || point > 0x10ffff || surrogate ? 0 : length;
}

bool is_utf8(struct span text) {
    for (uint64_t word; text.size >= sizeof word; text = span_from(text, sizeof word)) {
        memcpy(&word, text.data, sizeof word);
        if (word & 0x8080808080808080)
            break;
    }
    for (size_t i = 0, length; i < text.size; i += length) {
        length = utf8_length(text.data + i, text.size - i);
        if (!length)
            return false;
    }
    return true;
}

/* Takes the first character off `rest`, and returns it or its escape. */
static struct span escape_next(struct span *rest, char (*escape)[5]) {
    const uint8_t *at = rest->data;
    size_t length = utf8_length(at, rest->size);
    bool plain = length && *at >= 0x20 && *at != 0x7f && (*at != 0xc2 || at[1] >= 0xa0);
    *rest = span_from(*rest, plain ? length : 1);
    if (plain)
        return (struct span){at, length};
    snprintf(*escape, sizeof *escape, "\\x%02x", *at);
    return span_of(*escape);
}

void buffer_add_escaped(struct buffer *out, struct span text) {
    for (char escape[5]; text.size;) {
        struct span next = escape_next(&text, &escape);
        buffer_add(out, next.data, next.size);
    }
}

/* This allocates nothing, because file names and out-of-memory messages are made with it. */
struct shown show_text(struct span text) {
    enum {
        EDGE = 120
    };
    struct shown shown = {""};
    char escape[5], last[EDGE], tail[EDGE + 1] = "";
    size_t count = 0;
    while (text.size) {
        struct span next = escape_next(&text, &escape);
        for (size_t i = 0; i < next.size; i++, count++) {
            last[count % EDGE] = (char)next.data[i];
            if (count < sizeof shown.text - 1)
                shown.text[count] = (char)next.data[i];
        }
    }
    if (count < sizeof shown.text)
        return shown;
    for (size_t i = 0; i < EDGE; i++)
        tail[i] = last[(count + i) % EDGE];
    size_t head = EDGE, skipped = 0;
    while ((shown.text[head] & 0xc0) == 0x80)
        head--;
    while ((tail[skipped] & 0xc0) == 0x80)
        skipped++;
    snprintf(shown.text + head, sizeof shown.text - head, "...%s", tail + skipped);
    return shown;
}

bool text_matches(const char *text, const char *pattern) {
    for (; *pattern; pattern++) {
        size_t length = *text == *pattern;
        if (*pattern == '#')
            length = strspn(text, "0123456789");
        else if (*pattern == '%')
            length = strspn(text, "0123456789abcdef") >= 16 ? 16 : 0;
        if (!length)
            return false;
        text += length;
    }
    return !*text;
}

int text_require_utf8(struct span *text, struct error *err) {
    /* UTF-16 without a byte order mark can be valid UTF-8, but it has NULs. */
    if (!is_utf8(*text) || (text->size && memchr(text->data, '\0', text->size)))
        return error_set(err, -EBADMSG, "it is not UTF-8 text; save it with the encoding UTF-8");
    struct span mark = span_of("\xef\xbb\xbf");
    if (span_starts_with(*text, mark))
        *text = span_from(*text, mark.size);
    return 0;
}

void path_spell_out(struct buffer *out, const char *path) {
    char *here = *path == '/' ? NULL : getcwd(NULL, 0);
    if (here)
        buffer_print(out, "%s/", strcmp(here, "/") ? here : "");
    free(here);
    buffer_print(out, "%s", path);
    while (out->count > 1 && out->at[out->count - 1] == '/')
        buffer_truncate(out, out->count - 1);
}

/* Returns the edit distance, in quarters of an edit. Leaving off a letter at the end of `known`
 * costs only a quarter. */
static unsigned distance(const char *typed, const char *known) {
    enum {
        EDIT = 4,
        LONGEST = 63
    };
    unsigned row[LONGEST + 1], least = UINT32_MAX;
    size_t length = strnlen(known, LONGEST);
    for (unsigned k = 0; k <= length; k++)
        row[k] = EDIT * k;
    for (; *typed; typed++) {
        unsigned diagonal = row[0];
        row[0] += EDIT;
        for (size_t k = 1; k <= length; k++) {
            unsigned replaced = diagonal + (*typed == known[k - 1] ? 0 : EDIT);
            diagonal = row[k];
            row[k] = MIN(replaced, MIN(row[k], row[k - 1]) + EDIT);
        }
    }
    for (size_t k = 0; k <= length; k++)
        least = MIN(least, row[k] + (unsigned)(length - k));
    return least;
}

size_t text_nearest(const char *typed, const char *const *known, size_t count) {
    size_t best = 0;
    unsigned least = UINT32_MAX;
    for (size_t i = 0; i < count; i++) {
        /* A name with words added, such as "max-memory", is closer than its edit distance says. */
        unsigned far = distance(typed, known[i]) / (strstr(typed, known[i]) ? 4 : 1);
        if (far < least) {
            least = far;
            best = i;
        }
    }
    return best;
}
