#include "client/lib/launcher.h"

#include <stdio.h>
#include <unistd.h>

#include "client/lib/base/library.h"
#include "common/net/address.h"
#include "common/net/interfaces.h"

static const char *variable(const char *name, const char *fallback) {
    const char *text = getenv(name);
    return text && *text ? text : fallback;
}

static uint32_t number(const char *name, uint32_t fallback) {
    const char *text = variable(name, NULL);
    return text ? (uint32_t)strtoul(text, NULL, 10) : fallback;
}

struct shown launcher_own_host(void) {
    struct shown own = {""};
    const char *host = variable("DCPD_PEER_HOST", NULL), *master = variable("MASTER_ADDR", NULL);
    /* The first node of several is often told that the master is localhost. */
    if (master && host_is_loopback(master) &&
        number("LOCAL_WORLD_SIZE", UINT32_MAX) < number("WORLD_SIZE", 0))
        master = NULL;
    /* Every node can reach the master, so use this node's address on the way there. If the master's
     * name resolves to loopback here, this node is the master. */
    if (!host && master &&
        (host_is_loopback(master) || !network_address_towards(master, true, &own)))
        host = master;
    if (host)
        snprintf(own.text, sizeof own.text, "%s", host);
    else if (!master)
        gethostname(own.text, sizeof own.text - 1);
    return own;
}

/* Copies the first name of a Slurm node list such as "gpu[07-09,12],cpu1". */
static void first_node(const char *list, char *out, size_t size) {
    size_t used = 0;
    for (bool inside = false, skipping = false; *list && used + 1 < size; list++) {
        if (*list == ',' && !inside)
            break;
        if (*list == '[' || *list == ']') {
            inside = *list == '[';
            skipping = false;
        } else if (inside && (*list == ',' || *list == '-')) {
            skipping = true;
        } else if (!skipping) {
            out[used++] = *list;
        }
    }
    out[used] = '\0';
}

int dcp_launcher_options(struct dcp_options *options) {
    static char attempt[512], coordinator[256];
    bool many_nodes;
    if (variable("RANK", NULL) && variable("WORLD_SIZE", NULL)) {
        options->rank = number("RANK", 0);
        options->world_size = number("WORLD_SIZE", 1);
        many_nodes = number("LOCAL_WORLD_SIZE", 0) != options->world_size;
        snprintf(coordinator, sizeof coordinator, "%s", variable("MASTER_ADDR", ""));
        /* No variable of torchrun's is both new for each restart and the same on every node. */
        options->attempt_repeats = variable("TORCHELASTIC_RESTART_COUNT", NULL) != NULL;
        snprintf(attempt, sizeof attempt, "%s//%s", variable("TORCHELASTIC_RUN_ID", ""),
                 variable("MASTER_PORT", ""));
        many_nodes = many_nodes && *coordinator &&
                     (!host_is_loopback(coordinator) || variable("LOCAL_WORLD_SIZE", NULL));
    } else if (variable("SLURM_PROCID", NULL) && variable("SLURM_STEP_NUM_TASKS", NULL)) {
        options->rank = number("SLURM_PROCID", 0);
        options->world_size = number("SLURM_STEP_NUM_TASKS", 1);
        many_nodes = number("SLURM_STEP_NUM_NODES", 1) > 1;
        first_node(variable("SLURM_STEP_NODELIST", ""), coordinator, sizeof coordinator);
        snprintf(attempt, sizeof attempt, "%s/%s/%s", variable("SLURM_JOB_ID", ""),
                 variable("SLURM_STEP_ID", ""), variable("SLURM_RESTART_COUNT", ""));
    } else {
        return 0;
    }
    options->attempt = variable("DCPD_ATTEMPT", strcmp(attempt, "//") ? attempt : NULL);
    options->coordinator = variable("DCPD_COORDINATOR", many_nodes ? coordinator : NULL);
    return 1;
}
