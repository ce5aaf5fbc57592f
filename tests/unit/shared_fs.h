/* A cluster's file system at its worst, over a real folder. It has no locks. Each node keeps its
 * misses for five seconds. Any call may fail, before or after it has acted, and any process may be
 * paused or die before it. The processes are threads that take turns by a simulated clock, so a
 * seed decides everything. */
#pragma once

#include "common/store/posix.h"

enum {
    SHARED_FS_NODES = 8
};

/* A safeguard of the repository that the file system disables, to show that the safeguard is
 * needed. */
enum removed_rule {
    ALL_RULES,
    NO_CANCELLING,   /* a cancelled save can still commit */
    NO_GUARDS,       /* a cancelled removal still happens */
    NO_LEASE_CHECK,  /* a holder never sees its successor */
    MISSES_BELIEVED, /* a listing agrees with a cached miss */
};

struct process {
    void (*run)(void);
    unsigned node;       /* whose cache it uses at the moment */
    uint64_t generation; /* of the lease that the process believes it holds, or 0 */
    bool dead;           /* all its calls fail, until it clears this to start anew */
};

struct shared_fs {
    enum removed_rule removed;
    bool injects_faults;
    uint64_t now_ms;
    struct process *current;
    /* This hook is called before each removal and rename. `to` is NULL for a removal. */
    void (*before_change)(struct store *folder, const char *name, const char *to);
    unsigned calls, errors, pauses, deaths, stale_misses;
};

extern struct shared_fs shared_fs;

/* A folder, as the simulated file system shows it. */
struct store *shared_fs_open(const char *path);

/* Returns when all processes have ended. */
void shared_fs_run(struct process *processes, size_t count);

void shared_fs_sleep(uint64_t ms);

enum fate {
    WORKS,
    FAILS,
    FAILS_AFTER_DOING,
};

/* Lets other processes run, and draws the fault, if any, of this process's next call. Calls that
 * decide a race get more faults. */
enum fate next_fate(bool decisive);
