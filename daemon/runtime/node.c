#include "daemon/runtime/node.h"

#include <stdio.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "daemon/config/options.h"

int node_init(struct node *node, struct error *err) {
    node->id = random_u64();
    node->cpus = machine_cpus();
    /* Sixteen threads keep a device busy. Faster storage needs more, and cores for their checksums.
     */
    node->io_threads = node->options.io_threads ? node->options.io_threads
                                                : MIN(MAX(node->cpus / 2, 16), IO_THREADS_MAX);
    gethostname(node->name, sizeof node->name - 1);
    if (node->options.node)
        snprintf(node->name, sizeof node->name, "%s", node->options.node);
    TAILQ_INIT(&node->waiters);
    int r = uv_loop_init(&node->loop);
    if (r < 0 || !(node->workers = workers_new(&node->loop)))
        return error_system(err, r < 0 ? r : -ENOMEM, "starting the event loop");
    return 0;
}

void node_free(struct node *node) {
    uv_loop_close(&node->loop);
    options_free(&node->options);
    metrics_free(&node->metrics);
}
