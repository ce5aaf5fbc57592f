#include "daemon/config/options.h"

#include <stdio.h>
#include <strings.h>
#include <unistd.h>

#include "common/base/memory.h"

static int read_ports(const char *text, uint16_t *ports, struct error *err) {
    char *end;
    unsigned long first = strtoul(text, &end, 10), last = first;
    end += strspn(end, " ");
    if (*end == '-')
        last = strtoul(end + 1, &end, 10);
    if (end[strspn(end, " \t\r\n")] || !first || last < first || last > UINT16_MAX)
        return error_set(err, -EINVAL, "'%s' is no range like 7430-7439",
                         show_text(span_of(text)).text);
    ports[0] = (uint16_t)first;
    ports[1] = (uint16_t)last;
    return 0;
}

static int read_memory(const char *text, uint64_t *bytes, struct error *err) {
    int r = parse_size(text, machine_memory(), bytes, err);
    if (r == 0 && *bytes < MIB)
        return error_set(err, -EINVAL, "'%s' is less than 1 MiB; add a unit, as in 64G", text);
    return r;
}

static int read_threads(const char *text, unsigned *threads, struct error *err) {
    char *end;
    unsigned long count = strtoul(text, &end, 10);
    if (strcasecmp(text, "auto") != 0 &&
        (end[strspn(end, " \t\r\n")] || count < 1 || count > IO_THREADS_MAX))
        return error_set(err, -EINVAL, "'%s' is neither auto nor a number from 1 to %d",
                         show_text(span_of(text)).text, IO_THREADS_MAX);
    *threads = (unsigned)count;
    return 0;
}

static int read_switch(const char *text, bool *on, struct error *err) {
    static const char *const words[] = {"no", "yes", "false", "true", "off", "on", "0", "1"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(text, words[i]) == 0) {
            *on = i % 2;
            return 0;
        }
    }
    return error_set(err, -EINVAL, "'%s' is neither yes nor no", show_text(span_of(text)).text);
}

static int read_host_port(const char *text, int usual_port, struct host_port *address,
                          struct error *err) {
    int r = host_port_parse(text, address, err);
    if (r == 0 && !*address->port)
        return error_set(err, -EINVAL, "it needs a port, as in %s:%d", address->host, usual_port);
    return r;
}

static int check_listen(const char *text, struct error *err) {
    if (strncmp(text, "tcp:", 4) == 0)
        return read_host_port(text + 4, 7421, &(struct host_port){"", ""}, err);
    return address_parse(text, &(struct sockaddr_un){0}, err);
}

static int append(vec_texts *list, const char *text, struct error *err) {
    return vec_push(list, text) ? 0 : error_memory(err);
}

/* The options keep pointers to the text. */
static int apply(struct options *options, enum setting_key key, const char *text,
                 struct error *err) {
    switch (key) {
    case SET_LISTEN:
        return check_listen(text, err) < 0 ? error_code(err) : append(&options->listen, text, err);
    case SET_MEMORY:
        return read_memory(text, &options->memory, err);
    case SET_IO_THREADS:
        return read_threads(text, &options->io_threads, err);
    case SET_LINGER:
        return parse_duration(text, &options->linger_ms, err);
    case SET_IDLE_EXIT:
        return parse_duration(text, &options->idle_exit_ms, err);
    case SET_METRICS_LISTEN:
        return read_host_port(text, 7422, &options->metrics_listen, err);
    case SET_PEER_LISTEN:
        return read_host_port(text, 7420, &options->peer_listen, err);
    case SET_REPLICA_PORTS:
        return read_ports(text, options->replica_ports, err);
    case SET_TLS_ALLOW:
        return append(&options->allowed, text, err);
    case SET_INSECURE_PEERS:
        return read_switch(text, &options->insecure_peers, err);
    case SET_ROOT:
        return append(&options->roots, text, err);
    case SET_NODE:
        options->node = text;
        break;
    case SET_PEER_INTERFACE:
        options->peer_interface = text;
        break;
    case SET_TLS_CA:
        options->tls.ca = text;
        break;
    case SET_TLS_CERT:
        options->tls.certificate = text;
        break;
    case SET_TLS_KEY:
        options->tls.key = text;
        break;
    case SETTINGS:
        break;
    }
    return 0;
}

int option_check(enum setting_key key, const char *text, struct error *err) {
    struct options scratch = {0};
    int r = apply(&scratch, key, text, err);
    options_free(&scratch);
    return r;
}

static int prefix_with_origin(enum setting_key key, const struct given *given, struct error *err) {
    const struct setting *setting = &setting_table[key];
    if (*given->place.text)
        error_prefix(err, "%s: %s", given->place.text, setting->name);
    else if (setting->traits & IS_LIST)
        error_prefix(err, "--%s", setting->name);
    else
        error_prefix(err, "--%s (%s)", setting->name, setting_variable(key).text);
    return error_code(err);
}

int options_check_peer(const struct options *options, const char *host, struct error *err) {
    if (options->tls.key || options->insecure_peers || host_is_loopback(host))
        return 0;
    return error_set(
        err, -EACCES,
        "peers at %s need mutual TLS: give dcpd --tls-ca, --tls-cert and --tls-key, or "
        "on a network that you trust --insecure-peers",
        host);
}

static int check_roots(const struct options *options, struct error *err) {
    for (size_t i = 0; i < options->roots.count; i++) {
        const char *root = options->roots.at[i];
        if (*root != '/' || access(root, F_OK) < 0) {
            error_format(err, -EINVAL, 0, "%s must be the absolute path of a folder", root);
            return prefix_with_origin(SET_ROOT, &options->settings.of[SET_ROOT].at[i], err);
        }
    }
    return 0;
}

/* Loads the files with OpenSSL, which says which file is wrong and why. gRPC would only fail to
 * listen. */
static int try_tls(const struct tls_files *tls, struct error *err) {
    struct tls_context *context = NULL;
    int r = tls_context_new(tls, &context, err);
    tls_context_free(context);
    return r;
}

static int check_tls(const struct options *options, struct error *err) {
    const struct tls_files *tls = &options->tls;
    if (!tls->ca && !tls->certificate && !tls->key && !options->allowed.count)
        return 0;
    if (!tls->ca || !tls->certificate || !tls->key)
        return error_set(err, -EINVAL, "TLS needs all of --tls-ca, --tls-cert and --tls-key");
    return try_tls(tls, err);
}

int options_check_guards(const struct options *options, struct error *err) {
    bool over_tcp = false;
    for (size_t i = 0; i < options->listen.count; i++)
        over_tcp |= strncmp(options->listen.at[i], "tcp:", 4) == 0;
    if (over_tcp && !options->roots.count)
        return error_set(err, -EINVAL, "clients over TCP need a --root to be confined to");
    int r = over_tcp ? try_tls(&options->tls, err) : 0;
    const char *peers = options->peer_listen.host;
    return r == 0 && *peers ? options_check_peer(options, peers, err) : r;
}

int options_settle(struct options *options, struct error *err) {
    struct settings *settings = &options->settings;
    /* A user who sets idle-exit for an embedded daemon does not want snapshots to keep it alive for
     * longer, so that is linger's default too. */
    const char *linger = options->embedded && settings->of[SET_IDLE_EXIT].count
                             ? settings->of[SET_IDLE_EXIT].at->text
                             : setting_table[SET_LINGER].fallback;
    for (enum setting_key key = 0; key < SETTINGS; key++) {
        const char *fallback = key == SET_LINGER ? linger : setting_table[key].fallback;
        if (settings_put(settings, key, LAYER_DEFAULT, fallback, "", err) < 0)
            return error_code(err);
        for (size_t i = 0; i < settings->of[key].count; i++)
            if (apply(options, key, settings->of[key].at[i].text, err) < 0)
                return prefix_with_origin(key, &settings->of[key].at[i], err);
    }
    int r = check_roots(options, err);
    return r < 0 ? r : check_tls(options, err);
}

void options_free(struct options *options) {
    settings_free(&options->settings);
    vec_free(&options->listen);
    vec_free(&options->roots);
    vec_free(&options->allowed);
}
