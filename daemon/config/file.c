#include "daemon/config/file.h"

#include <ctype.h>
#include <ini.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

#include "daemon/config/options.h"

#define FILE_MAX MIB

/* Debian's inih lets a program set these. Another build has lines of 200 bytes, and only `;` starts
 * a comment after a value. */
#pragma weak ini_max_line
#pragma weak ini_inline_comment_prefixes
extern int ini_max_line;
extern char *ini_inline_comment_prefixes;

struct reading {
    struct settings *settings;
    const char *path;
    struct config_user user;
    const char *rest; /* the text after the current line */
    unsigned line;
    struct shown section;
    enum layer layer;          /* of the section; LAYER_DEFAULT in another user's */
    unsigned set_at[SETTINGS]; /* the line of the section that sets each key, or 0 */
    struct error *err;
    unsigned failed_at;
};

/* Hands inih one line at a time, because inih does not tell its handler the line's number. The
 * indent is left out, since inih takes an indented line for the continuation of a value. */
static char *next_line(char *out, int room, void *context) {
    struct reading *reading = context;
    if (reading->failed_at || !*reading->rest)
        return NULL;
    const char *line = reading->rest + strspn(reading->rest, " \t");
    size_t size = strcspn(line, "\r\n");
    reading->rest = line + size + (strncmp(line + size, "\r\n", 2) == 0 ? 2 : line[size] != '\0');
    reading->line++;
    snprintf(out, (size_t)room, "%.*s", (int)size, line);
    if (*line == '#' || *line == ';')
        return out;

    if (size >= (size_t)room - 1)
        error_format(reading->err, -EINVAL, 0, "the line is longer than %d bytes", room - 2);
    else if (strstr(out, "\xc2\xa0"))
        error_format(reading->err, -EINVAL, 0,
                     "the line has a non-breaking space; replace it with an ordinary space");
    else
        return out;
    reading->failed_at = reading->line;
    return NULL;
}

static int enter_section(struct reading *reading, const char *section) {
    struct shown title = show_text(span_of(section));
    if (strcmp(title.text, reading->section.text) == 0)
        return 0;
    reading->section = title;
    memset(reading->set_at, 0, sizeof reading->set_at);

    char kind[sizeof title.text], name[sizeof title.text], extra, id[16];
    int words = sscanf(title.text, "%255s %255s %c", kind, name, &extra);
    if (words == 1 && strcasecmp(kind, "dcpd") == 0) {
        reading->layer = LAYER_FILE;
        return 0;
    }
    if (words != 2 || strcasecmp(kind, "user") != 0)
        return error_set(reading->err, -EINVAL,
                         "[%s] is no section; write [user NAME] for one user's settings",
                         title.text);
    snprintf(id, sizeof id, "%u", reading->user.id);
    bool own = !strcmp(name, id) || (reading->user.name && !strcasecmp(name, reading->user.name));
    reading->layer = own ? LAYER_USER : LAYER_DEFAULT;
    return 0;
}

/* Removes the quotes around a value, if it has any. */
static int unquote(struct span *value, struct error *err) {
    if (memmem(value->data, value->size, " #", 2))
        return error_set(
            err, -EINVAL,
            "this build reads no # comment after a value; move it to a line of its own");
    if (!value->size || !strchr("\"'", *value->data))
        return 0;
    if (value->size < 2 || value->data[value->size - 1] != *value->data)
        return error_set(
            err, -EINVAL,
            "the quote is not closed; # or ; after a space starts a comment, even in quotes");
    *value = (struct span){value->data + 1, value->size - 2};
    while (value->size && isspace(value->data[0]))
        *value = span_from(*value, 1);
    while (value->size && isspace(value->data[value->size - 1]))
        value->size--;
    return 0;
}

static void lower(struct buffer *text, size_t count) {
    for (size_t i = 0; i < MIN(count, text->count); i++)
        text->at[i] = (uint8_t)tolower(text->at[i]);
}

/* Appends the value as the flag would take it: with a relative path resolved, and a host in lower
 * case. */
static void normalize_value(const struct reading *reading, enum setting_key key, struct span value,
                            struct buffer *out) {
    if (setting_table[key].traits & IS_PATH && value.size && *value.data != '/')
        buffer_add(out, reading->path, (size_t)(strrchr(reading->path, '/') + 1 - reading->path));
    buffer_add(out, value.data, value.size);
    const char *text = buffer_text(out);
    if (setting_table[key].traits & IS_HOST || (key == SET_LISTEN && !strncasecmp(text, "tcp:", 4)))
        lower(out, SIZE_MAX);
    else if (key == SET_LISTEN && !strncasecmp(text, "unix:", 5))
        lower(out, 5);
}

static int take_setting(struct reading *reading, const char *name, const char *value) {
    struct error *err = reading->err;
    enum setting_key key = setting_named(name);
    if (key == SETTINGS)
        return error_set(err, -EINVAL, "there is no key '%s'; the nearest is '%s'",
                         show_text(span_of(name)).text, setting_table[setting_nearest(name)].name);
    if (reading->set_at[key] && !(setting_table[key].traits & IS_LIST))
        return error_set(err, -EINVAL, "%s is set in line %u too; remove one of them",
                         setting_table[key].name, reading->set_at[key]);
    reading->set_at[key] = reading->line;
    struct span unquoted = span_of(value);
    if (unquote(&unquoted, err) < 0)
        return error_code(err);
    struct buffer text = {0};
    normalize_value(reading, key, unquoted, &text);
    int r = text.failed ? error_memory(err) : 0;
    if (r == 0 && text.count && (r = option_check(key, buffer_text(&text), err)) < 0)
        error_prefix(err, "%s", setting_table[key].name);
    char place[PATH_MAX + 16];
    snprintf(place, sizeof place, "%s:%u", reading->path, reading->line);
    if (r == 0 && reading->layer != LAYER_DEFAULT)
        r = settings_put(reading->settings, key, reading->layer, buffer_text(&text), place, err);
    buffer_free(&text);
    return r;
}

static int on_pair(void *context, const char *section, const char *name, const char *value) {
    struct reading *reading = context;
    if (enter_section(reading, section) < 0 || take_setting(reading, name, value ? value : "") < 0)
        reading->failed_at = reading->line;
    return 1;
}

int config_parse(struct settings *settings, const struct buffer *text, const char *path,
                 struct config_user user, struct error *err) {
    struct span contents = {(const uint8_t *)buffer_text(text), text->count};
    if (text_require_utf8(&contents, err) < 0) {
        error_prefix(err, "%s", path);
        return err->code = -EINVAL;
    }
    if (&ini_max_line && &ini_inline_comment_prefixes) {
        ini_max_line = 2 * PATH_MAX;
        ini_inline_comment_prefixes = (char *)";#";
    }
    struct reading reading = {
        settings, path, user, (const char *)contents.data, .layer = LAYER_FILE, .err = err};
    int malformed = ini_parse_stream(next_line, &reading, on_pair, &reading);
    if (malformed < 0)
        return error_memory(err);
    if (malformed)
        error_format(err, -EINVAL, 0, "write the line as KEY = VALUE, or start it with #");
    else if (!reading.failed_at)
        return 0;
    error_prefix(err, "%s:%u", path, malformed ? (unsigned)malformed : reading.failed_at);
    return error_code(err);
}

static int read_text(const char *path, struct buffer *text, struct error *err) {
    FILE *file = fopen(path, "re");
    int r = file ? 0 : -errno;
    char piece[4096];
    for (size_t got; r == 0 && (got = fread(piece, 1, sizeof piece, file));) {
        buffer_add(text, piece, got);
        r = text->failed ? -ENOMEM : text->count > FILE_MAX ? -EFBIG : 0;
    }
    if (r == 0 && ferror(file))
        r = -errno;
    if (file)
        fclose(file);
    return r < 0
               ? error_set(err, r, "cannot read the configuration file %s: %s", path, strerror(-r))
               : 0;
}

int config_read(struct settings *settings, const char *path, struct error *err) {
    struct buffer text = {0}, whole = {0};
    const struct passwd *account = getpwuid(geteuid());
    path_spell_out(&whole, path);
    int r = whole.failed ? error_memory(err) : read_text(path, &text, err);
    if (r == 0 && *buffer_text(&whole) != '/')
        r = error_set(err, -ENOENT, "the current folder is gone; give the whole path of %s", path);
    if (r == 0)
        r = config_parse(settings, &text, buffer_text(&whole),
                         (struct config_user){account ? account->pw_name : NULL, geteuid()}, err);
    buffer_free(&text);
    buffer_free(&whole);
    return r;
}
