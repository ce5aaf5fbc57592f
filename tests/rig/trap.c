#include "tests/rig/trap.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct trap *trap;

int rig_open(const char *name, int flags) {
    char path[PATH_MAX];
    const char *folder = getenv("DCPD_TEST_FAULTS");
    snprintf(path, sizeof path, "%s/%s", folder ? folder : "", name);
    return folder ? open(path, flags | O_CLOEXEC) : -1;
}

__attribute__((constructor)) static void map_trap(void) {
    int file = rig_open("trap", O_RDWR);
    if (file < 0)
        return;
    trap = mmap(NULL, sizeof *trap, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (trap == MAP_FAILED)
        abort();
    close(file);
}

const struct trap *trap_strikes(const char *call) {
    if (!trap || trap->countdown <= 0)
        return NULL;
    char word[sizeof trap->struck];
    snprintf(word, sizeof word, " %s ", call);
    if (!strstr(trap->calls, word) || --trap->countdown != 0)
        return NULL;
    snprintf(trap->struck, sizeof trap->struck, "%s", call);
    return trap;
}
