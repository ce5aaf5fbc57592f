#include "daemon/config/settings.h"

#include <ctype.h>
#include <stdio.h>
#include <strings.h>

const struct setting setting_table[SETTINGS] = {
    [SET_LISTEN] = {"listen", "unix:PATH|tcp:HOST:PORT", IS_LIST, NULL,
                    "where to wait for trainers (default: systemd's socket, or else\n"
                    "/tmp/dcpd-UID/dcpd.sock)"},
    [SET_MEMORY] =
        {"memory", "SIZE", 0, "50%",
         "the most memory for staging buffers, such as 64G or 25% of the machine or cgroup"},
    [SET_LINGER] = {"linger", "TIME", 0, "10min",
                    "how long the snapshots of a job that has died stay in memory"},
    [SET_IDLE_EXIT] = {"idle-exit", "TIME", 0, "30s", "how long an embedded daemon stays idle"},
    [SET_IO_THREADS] =
        {"io-threads", "COUNT", 0, "auto",
         "the reads or writes that a save or load has in flight on this node, up to 64;\n"
         "auto is half of the cores, and at least 16"},
    [SET_NODE] = {"node", "NAME", 0, NULL, "this node's name in messages (default: its host name)"},
    [SET_METRICS_LISTEN] = {"metrics-listen", "HOST:PORT", IS_HOST, NULL,
                            "where to serve /metrics for Prometheus"},
    [SET_PEER_LISTEN] = {"peer-listen", "HOST:PORT", IS_HOST, NULL,
                         "where to serve other daemons and the control service"},
    [SET_PEER_INTERFACE] = {"peer-interface", "NAME[,NAME...]", 0, NULL,
                            "the network interface for other daemons and replicas: the first of\n"
                            "these that is up (default: that on the way to rank 0)"},
    [SET_REPLICA_PORTS] = {"replica-ports", "FIRST-LAST", 0, NULL,
                           "where other nodes fetch snapshots, one port a job (default: any)"},
    [SET_TLS_CA] = {"tls-ca", "FILE", IS_PATH, NULL, "the authority for mutual TLS"},
    [SET_TLS_CERT] = {"tls-cert", "FILE", IS_PATH, NULL, "this node's certificate"},
    [SET_TLS_KEY] = {"tls-key", "FILE", IS_PATH, NULL, "its key"},
    [SET_TLS_ALLOW] = {"tls-allow", "NAME", IS_LIST, NULL,
                       "admit only certificates with this name"},
    [SET_INSECURE_PEERS] = {"insecure-peers", NULL, 0, "no",
                            "allow peers without TLS beyond loopback"},
    [SET_ROOT] = {"root", "DIR", IS_LIST | IS_PATH, NULL,
                  "a folder that trainers over TCP may save within"},
};

struct shown setting_variable(enum setting_key key) {
    struct shown variable;
    snprintf(variable.text, sizeof variable.text, "DCPD_%s", setting_table[key].name);
    for (char *at = variable.text; *at; at++)
        *at = (char)(*at == '-' ? '_' : toupper((unsigned char)*at));
    return variable;
}

/* Returns the name as the table spells it, also if it is written as a flag or a variable. */
static struct shown respell(const char *name) {
    struct shown plain = {""};
    name += strspn(name, "-");
    name += strncasecmp(name, "dcpd_", 5) == 0 ? 5 : 0;
    for (size_t used = 0; *name && used + 1 < sizeof plain.text; used++) {
        size_t gap = strspn(name, "-_ \t");
        plain.text[used] = (char)(gap ? '-' : tolower((unsigned char)*name));
        name += MAX(gap, 1);
    }
    return plain;
}

enum setting_key setting_named(const char *name) {
    struct shown plain = respell(name);
    enum setting_key key = 0;
    while (key < SETTINGS && strcmp(setting_table[key].name, plain.text) != 0)
        key++;
    return key;
}

enum setting_key setting_nearest(const char *name) {
    const char *names[SETTINGS];
    for (enum setting_key key = 0; key < SETTINGS; key++)
        names[key] = setting_table[key].name;
    return (enum setting_key)text_nearest(respell(name).text, names, SETTINGS);
}

static void forget(struct settings *settings, enum setting_key key) {
    while (settings->of[key].count)
        free(settings->of[key].at[--settings->of[key].count].text);
}

int settings_put(struct settings *settings, enum setting_key key, enum layer layer,
                 const char *text, const char *place, struct error *err) {
    if (!text || !*text || layer < settings->layers[key])
        return 0;
    if (layer > settings->layers[key] || !(setting_table[key].traits & IS_LIST))
        forget(settings, key);
    settings->layers[key] = layer;
    struct given given = {strdup(text), show_text(span_of(place))};
    if (given.text && vec_push(&settings->of[key], given))
        return 0;
    free(given.text);
    return error_memory(err);
}

void settings_free(struct settings *settings) {
    for (enum setting_key key = 0; key < SETTINGS; key++) {
        forget(settings, key);
        vec_free(&settings->of[key]);
    }
}
