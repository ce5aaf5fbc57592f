/* The configuration file: lines of `key = value`, for every user and then in sections
 * `[user NAME]`. */
#pragma once

#include "daemon/config/settings.h"

#define CONFIG_DEFAULT "/etc/dcpd/dcpd.conf"

struct config_user {
    const char *name; /* may be NULL */
    unsigned id;
};

/* Checks every line, whichever user it is for. `path` is absolute. Changes `text`. */
int config_parse(struct settings *settings, struct buffer *text, const char *path,
                 struct config_user user, struct error *err);

/* For the user that this process runs as. */
int config_read(struct settings *settings, const char *path, struct error *err);
