#include "daemon/options.h"

#include <getopt.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/base/text.h"

static const char usage[] =
    "Usage: dcpd [--listen unix:PATH|tcp:HOST:PORT]... [--peer-listen HOST:PORT] [--memory SIZE]\n"
    "\n"
    "Saves and loads the checkpoints of this user's trainers. Trainers start a daemon by\n"
    "themselves when none is running.\n"
    "\n"
    "  --listen unix:PATH  where to wait for trainers (default /tmp/dcpd-UID/dcpd.sock)\n"
    "  --memory SIZE       the most memory for images, such as 64G or 25% (default 50% of the\n"
    "                      machine or cgroup; DCPD_MEMORY)\n"
    "  --linger TIME       how long the snapshots of a job that has died stay in memory (default\n"
    "                      10min; DCPD_LINGER)\n"
    "  --replica-ports FIRST-LAST\n"
    "                      where other nodes fetch snapshots, one port for each job (default: "
    "any;\n"
    "                      DCPD_REPLICA_PORTS)\n"
    "  --peer-listen HOST:PORT\n"
    "                      where to serve other daemons and the control service "
    "(DCPD_PEER_LISTEN)\n"
    "  --tls-ca FILE, --tls-cert FILE, --tls-key FILE\n"
    "                      for mutual TLS (DCPD_TLS_CA, DCPD_TLS_CERT, DCPD_TLS_KEY)\n"
    "  --tls-allow NAME    admit only certificates with this name; may be repeated\n"
    "  --insecure-peers    allow peers without TLS beyond loopback\n"
    "  --listen tcp:HOST:PORT, --root DIR\n"
    "                      admit trainers over TCP, to the folders within a DIR; may be repeated\n"
    "  --node NAME         this node's name in messages (default: its host name)\n"
    "  --embedded          detach, log beside the socket, and exit when idle\n"
    "  --idle-exit TIME    how long an embedded daemon stays idle (default 30s; DCPD_IDLE_EXIT)\n"
    "  --help, --version\n"
    "\n"
    "SIGTERM or SIGINT finishes the saves in flight, flushes the newest snapshots and exits; a\n"
    "second one exits at once.\n";

static const char *setting(const char *variable) {
    const char *text = getenv(variable);
    return text && *text ? text : NULL;
}

/* Settings as they were typed; NULL for the default. */
struct quantities {
    const char *memory, *idle_exit, *linger, *replica_ports;
};

static int read_ports(const char *text, uint16_t *ports, struct error *err) {
    char *end;
    unsigned long first = strtoul(text, &end, 10), last = first;
    end += strspn(end, " ");
    if (*end == '-')
        last = strtoul(end + 1, &end, 10);
    if (end[strspn(end, " \t\r\n")] || !first || last < first || last > UINT16_MAX)
        return error_set(err, -EINVAL,
                         "--replica-ports (DCPD_REPLICA_PORTS): '%s' is no range like 7430-7439",
                         text);
    ports[0] = (uint16_t)first;
    ports[1] = (uint16_t)last;
    return 0;
}

static int read_quantities(struct options *options, const struct quantities *given,
                           struct error *err) {
    const char *memory = given->memory ? given->memory : "50%";
    /* Whoever says when an embedded daemon is to exit does not want snapshots to keep it. */
    const char *linger = given->linger                           ? given->linger
                         : options->embedded && given->idle_exit ? given->idle_exit
                                                                 : "10min";
    int r = parse_size(memory, machine_memory(), &options->memory, err);
    if (r == 0 && options->memory < MIB)
        r = error_set(err, -EINVAL, "'%s' is less than 1 MiB; add a unit, as in 64G", memory);
    if (r < 0)
        error_prefix(err, "--memory (DCPD_MEMORY)");
    else if ((r = parse_duration(given->idle_exit ? given->idle_exit : "30s",
                                 &options->idle_exit_ms, err)) < 0)
        error_prefix(err, "--idle-exit (DCPD_IDLE_EXIT)");
    else if ((r = parse_duration(linger, &options->linger_ms, err)) < 0)
        error_prefix(err, "--linger (DCPD_LINGER)");
    else if (given->replica_ports)
        r = read_ports(given->replica_ports, options->replica_ports, err);
    return r;
}

static int check_security(const struct options *options, struct error *err) {
    const struct tls_files *tls = &options->tls;
    for (size_t i = 0; i < options->roots.count; i++) {
        const char *root = options->roots.at[i];
        if (*root != '/' || access(root, F_OK) < 0)
            return error_set(err, -EINVAL, "--root %s must be the absolute path of a folder", root);
    }
    if (!tls->ca && !tls->certificate && !tls->key && !options->allowed.count)
        return 0;
    if (!tls->ca || !tls->certificate || !tls->key)
        return error_set(err, -EINVAL, "TLS needs all of --tls-ca, --tls-cert and --tls-key");
    /* OpenSSL says which file is wrong and why; gRPC would only fail to listen. */
    struct tls_context *context = NULL;
    int r = tls_context_new(tls, &context, err);
    tls_context_free(context);
    return r;
}

int options_parse(struct options *options, int argc, char **argv, struct error *err) {
    static const struct option flags[] = {
        {"listen", required_argument, NULL, 'l'},
        {"peer-listen", required_argument, NULL, 'p'},
        {"tls-ca", required_argument, NULL, 'A'},
        {"tls-cert", required_argument, NULL, 'C'},
        {"tls-key", required_argument, NULL, 'K'},
        {"tls-allow", required_argument, NULL, 'a'},
        {"insecure-peers", no_argument, NULL, 'I'},
        {"root", required_argument, NULL, 'r'},
        {"node", required_argument, NULL, 'n'},
        {"memory", required_argument, NULL, 'm'},
        {"idle-exit", required_argument, NULL, 'i'},
        {"embedded", no_argument, NULL, 'e'},
        {"cuda-worker", no_argument, NULL, 'w'},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},
        {"linger", required_argument, NULL, 'L'},
        {"replica-ports", required_argument, NULL, 'P'},
        {0},
    };
    struct quantities given = {setting("DCPD_MEMORY"), setting("DCPD_IDLE_EXIT"),
                               setting("DCPD_LINGER"), setting("DCPD_REPLICA_PORTS")};
    options->peer_listen = setting("DCPD_PEER_LISTEN");
    options->tls = (struct tls_files){setting("DCPD_TLS_CA"), setting("DCPD_TLS_CERT"),
                                      setting("DCPD_TLS_KEY")};
    for (int flag; (flag = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
        switch (flag) {
        case 'l':
        case 'a':
        case 'r': {
            vec_texts *list = flag == 'l'   ? &options->listen
                              : flag == 'a' ? &options->allowed
                                            : &options->roots;
            if (!vec_push(list, optarg))
                return error_memory(err);
            break;
        }
        case 'p':
            options->peer_listen = optarg;
            break;
        case 'A':
            options->tls.ca = optarg;
            break;
        case 'C':
            options->tls.certificate = optarg;
            break;
        case 'K':
            options->tls.key = optarg;
            break;
        case 'I':
            options->insecure_peers = true;
            break;
        case 'n':
            options->node = optarg;
            break;
        case 'm':
            given.memory = optarg;
            break;
        case 'i':
            given.idle_exit = optarg;
            break;
        case 'L':
            given.linger = optarg;
            break;
        case 'P':
            given.replica_ports = optarg;
            break;
        case 'e':
            options->embedded = true;
            break;
        case 'w':
            options->cuda_worker = true;
            break;
        case 'h':
            fputs(usage, stdout);
            return 1;
        case 'v':
            puts("dcpd " DCPD_VERSION);
            return 1;
        default:
            return error_set(err, -EINVAL, "%s %s; see dcpd --help", argv[optind - 1],
                             flag == ':' ? "needs a value" : "is not an option");
        }
    }
    if (optind < argc)
        return error_set(err, -EINVAL, "unexpected argument '%s'; see dcpd --help", argv[optind]);
    int r = check_security(options, err);
    return r < 0 ? r : read_quantities(options, &given, err);
}

void options_free(struct options *options) {
    vec_free(&options->listen);
    vec_free(&options->roots);
    vec_free(&options->allowed);
}
