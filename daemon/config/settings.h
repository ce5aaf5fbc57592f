/* The daemon's settings as they were typed, and where each came from. A setting has one name, which
 * is its flag, its key in the file and, in capitals after DCPD_, its variable. */
#pragma once

#include "common/base/text.h"

enum setting_key {
    SET_LISTEN,
    SET_MEMORY,
    SET_IO_THREADS,
    SET_IDLE_EXIT,
    SET_LINGER,
    SET_NODE,
    SET_METRICS_LISTEN,
    SET_PEER_LISTEN,
    SET_PEER_INTERFACE,
    SET_REPLICA_PORTS,
    SET_TLS_CA,
    SET_TLS_CERT,
    SET_TLS_KEY,
    SET_TLS_ALLOW,
    SET_INSECURE_PEERS,
    SET_ROOT,
    SETTINGS,
};

enum setting_traits {
    IS_LIST = 1, /* may be repeated, and has no variable */
    IS_PATH = 2, /* in a file, relative to that file */
    IS_HOST = 4, /* letter case is ignored */
};

struct setting {
    const char *name;
    const char *argument; /* NULL for a switch */
    unsigned traits;
    const char *fallback; /* the default value, or NULL */
    const char *help;
};

extern const struct setting setting_table[SETTINGS];

struct shown setting_variable(enum setting_key key);

/* Finds a setting by name, in any letter case, and with '_' or ' ' for '-'. Returns SETTINGS if
 * there is none. */
enum setting_key setting_named(const char *name);

/* Returns the setting that a misspelt name was most likely meant to be. */
enum setting_key setting_nearest(const char *name);

/* Where a setting comes from. A later layer replaces all values that an earlier layer gives the
 * setting. */
enum layer {
    LAYER_DEFAULT,
    LAYER_FILE,
    LAYER_USER, /* the file's section for this user */
    LAYER_VARIABLE,
    LAYER_FLAG,
};

struct given {
    char *text;
    struct shown place; /* "FILE:LINE", if it is from a file */
};

/* A zeroed one is empty. */
struct settings {
    VEC(struct given) of[SETTINGS];
    enum layer layers[SETTINGS];
};

/* Copies both strings. An empty `text` is ignored. */
int settings_put(struct settings *settings, enum setting_key key, enum layer layer,
                 const char *text, const char *place, struct error *err);

void settings_free(struct settings *settings);
