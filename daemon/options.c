#include "daemon/options.h"

#include <getopt.h>
#include <stdio.h>

#include "common/base/machine.h"
#include "common/base/text.h"

static const char usage[] =
    "Usage: dcpd [--listen unix:PATH]... [--memory SIZE]\n"
    "\n"
    "Saves and loads the checkpoints of this user's trainers. Trainers start a daemon by\n"
    "themselves when none is running.\n"
    "\n"
    "  --listen unix:PATH  where to wait for trainers (default /tmp/dcpd-UID/dcpd.sock)\n"
    "  --memory SIZE       the most memory for images, such as 64G or 25% (default 50% of the\n"
    "                      machine or cgroup; DCPD_MEMORY)\n"
    "  --embedded          detach, log beside the socket, and exit when idle\n"
    "  --idle-exit TIME    how long an embedded daemon stays idle (default 30s; DCPD_IDLE_EXIT)\n"
    "  --help, --version\n"
    "\n"
    "SIGTERM or SIGINT finishes the saves in flight and exits; a second one exits at once.\n";

static const char *setting(const char *variable, const char *fallback) {
    const char *text = getenv(variable);
    return text && *text ? text : fallback;
}

static int read_quantities(struct options *options, const char *memory, const char *idle_exit,
                           struct error *err) {
    int r = parse_size(memory, machine_memory(), &options->memory, err);
    if (r == 0 && options->memory < MIB)
        r = error_set(err, -EINVAL, "'%s' is less than 1 MiB; add a unit, as in 64G", memory);
    if (r < 0)
        error_prefix(err, "--memory (DCPD_MEMORY)");
    else if ((r = parse_duration(idle_exit, &options->idle_exit_ms, err)) < 0)
        error_prefix(err, "--idle-exit (DCPD_IDLE_EXIT)");
    return r;
}

int options_parse(struct options *options, int argc, char **argv, struct error *err) {
    static const struct option flags[] = {
        {"listen", required_argument, NULL, 'l'},    {"memory", required_argument, NULL, 'm'},
        {"idle-exit", required_argument, NULL, 'i'}, {"embedded", no_argument, NULL, 'e'},
        {"cuda-worker", no_argument, NULL, 'w'},     {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},         {0},
    };
    const char *memory = setting("DCPD_MEMORY", "50%");
    const char *idle_exit = setting("DCPD_IDLE_EXIT", "30s");
    for (int flag; (flag = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
        switch (flag) {
        case 'l':
            if (!vec_push(&options->listen, optarg))
                return error_memory(err);
            break;
        case 'm':
            memory = optarg;
            break;
        case 'i':
            idle_exit = optarg;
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
    return read_quantities(options, memory, idle_exit, err);
}
