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

/* Where inih lets a program choose, as Debian's does. Otherwise a line has 200 bytes. */
#pragma weak ini_max_line
extern int ini_max_line;

struct reading {
    struct settings *settings;
    const char *path;
    struct config_user user;
    const char *rest;
    unsigned line;
    enum layer layer; /* of this section; LAYER_DEFAULT in another user's */
    unsigned set_at[SETTINGS];
    struct error *err;
    unsigned failed_at;
};

static struct span trim(struct span text) {
    while (text.size && isspace(text.data[0]))
        text = span_from(text, 1);
    while (text.size && isspace(text.data[text.size - 1]))
        text.size--;
    return text;
}

/* A comment starts a line or follows a space, outside quotes. */
static struct span without_comment(struct span line) {
    bool quoted = false;
    for (size_t i = 0; i < line.size; i++) {
        quoted ^= line.data[i] == '"';
        if (!quoted && (line.data[i] == '#' || line.data[i] == ';') &&
            (i == 0 || isspace(line.data[i - 1])))
            line.size = i;
    }
    return trim(line);
}

static int enter_section(struct reading *reading, struct span line) {
    struct shown title = show_text(trim((struct span){line.data + 1, line.size - 2}));
    memset(reading->set_at, 0, sizeof reading->set_at);
    reading->layer = LAYER_FILE;
    if (strcasecmp(title.text, "dcpd") == 0)
        return 0;
    if (strncasecmp(title.text, "user", 4) != 0 || title.text[4] != ' ')
        return error_set(reading->err, -EINVAL,
                         "[%s] is no section; write [user NAME] for one user's settings",
                         title.text);
    const char *name = title.text + 4 + strspn(title.text + 4, " ");
    char id[16];
    snprintf(id, sizeof id, "%u", reading->user.id);
    bool own = !strcmp(name, id) || (reading->user.name && !strcasecmp(name, reading->user.name));
    reading->layer = own ? LAYER_USER : LAYER_DEFAULT;
    return 0;
}

/* Gives inih each line without its indent, which that would take for a continuation. */
static char *next_line(char *out, int room, void *context) {
    struct reading *reading = context;
    if (reading->failed_at || !*reading->rest)
        return NULL;
    struct span line = {(const uint8_t *)reading->rest, strcspn(reading->rest, "\r\n")};
    reading->rest += line.size;
    reading->rest += strncmp(reading->rest, "\r\n", 2) == 0 ? 2 : *reading->rest != '\0';
    reading->line++;
    line = without_comment(line);
    int r = 0;
    if (line.size >= (size_t)room - 1)
        r = error_set(reading->err, -EINVAL, "the line is longer than %d bytes", room - 2);
    else if (span_starts_with(line, span_of("[")) && span_ends_with(line, "]"))
        r = enter_section(reading, line);
    if (r < 0) {
        reading->failed_at = reading->line;
        return NULL;
    }
    snprintf(out, (size_t)room, "%.*s", (int)line.size, line.data);
    return out;
}

static void lower(struct buffer *text, size_t count) {
    for (size_t i = 0; i < MIN(count, text->count); i++)
        text->at[i] = (uint8_t)tolower(text->at[i]);
}

/* As it would be given to the flag. */
static void spell_out(const struct reading *reading, enum setting_key key, struct span value,
                      struct buffer *out) {
    if (value.size >= 2 && strchr("\"'", *value.data) && value.data[value.size - 1] == *value.data)
        value = trim((struct span){value.data + 1, value.size - 2});
    if (setting_table[key].traits & IS_PATH && value.size && *value.data != '/')
        buffer_add(out, reading->path, (size_t)(strrchr(reading->path, '/') + 1 - reading->path));
    buffer_add(out, value.data, value.size);
    const char *text = buffer_text(out);
    if (setting_table[key].traits & IS_HOST || (key == SET_LISTEN && !strncasecmp(text, "tcp:", 4)))
        lower(out, SIZE_MAX);
    else if (key == SET_LISTEN && !strncasecmp(text, "unix:", 5))
        lower(out, 5);
}

static int take(struct reading *reading, const char *name, const char *value) {
    struct error *err = reading->err;
    enum setting_key key = setting_named(name);
    if (key == SETTINGS)
        return error_set(err, -EINVAL, "there is no key '%s'; the nearest is '%s'",
                         show_text(span_of(name)).text, setting_table[setting_nearest(name)].name);
    if (reading->set_at[key] && !(setting_table[key].traits & IS_LIST))
        return error_set(err, -EINVAL, "%s is set in line %u too; remove one of them",
                         setting_table[key].name, reading->set_at[key]);
    reading->set_at[key] = reading->line;
    struct buffer text = {0};
    spell_out(reading, key, span_of(value), &text);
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
    (void)section;
    struct reading *reading = context;
    if (take(reading, name, value ? value : "") < 0)
        reading->failed_at = reading->line;
    return 1;
}

/* What is pasted from a web page has spaces that do not break. */
static void flatten_spaces(struct buffer *text) {
    size_t kept = 0;
    for (size_t i = 0; i < text->count; i++) {
        bool hard = text->at[i] == 0xc2 && text->at[i + 1] == 0xa0;
        text->at[kept++] = hard ? ' ' : text->at[i];
        i += hard;
    }
    buffer_truncate(text, kept);
}

int config_parse(struct settings *settings, struct buffer *text, const char *path,
                 struct config_user user, struct error *err) {
    text_to_utf8(text);
    flatten_spaces(text);
    if (strlen(buffer_text(text)) != text->count)
        return error_set(err, -EINVAL, "%s is not text; save it as UTF-8", path);
    if (&ini_max_line)
        ini_max_line = 2 * PATH_MAX;
    struct reading reading = {settings, path, user, buffer_text(text), 0, LAYER_FILE, .err = err};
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
