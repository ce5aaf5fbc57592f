/* The wheel's dcpd. A daemon starts its CUDA worker from /proc/self/exe, perhaps after an upgrade
 * has removed the wheel's files. So this program holds the worker and needs only libc, and loads
 * the rest of the daemon, with its bundled libraries, from libdcpd.so. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "daemon/gpu/worker.h"

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "--cuda-worker") == 0)
        return gpu_worker_main();
    void *library = dlopen("$ORIGIN/../lib/libdcpd.so", RTLD_NOW | RTLD_LOCAL);
    int (*daemon_main)(int, char **) = library ? dlsym(library, "main") : NULL;
    if (!daemon_main) {
        fprintf(stderr, "dcpd: %s; install the wheel again\n", dlerror());
        return 1;
    }
    return daemon_main(argc, argv);
}
