/* The configuration file. Its `key = value` lines apply to every user, or in a section `[user
 * NAME]` to one. */
#pragma once

#include "daemon/config/settings.h"

#define CONFIG_DEFAULT "/etc/dcpd/dcpd.conf"

struct config_user {
    const char *name; /* may be NULL */
    unsigned id;
};

/* Applies the lines that are for `user`, and checks every line, whichever user it is for. `path` is
 * absolute. */
int config_parse(struct settings *settings, const struct buffer *text, const char *path,
                 struct config_user user, struct error *err);

/* Reads the file for the user that this process runs as. */
int config_read(struct settings *settings, const char *path, struct error *err);
