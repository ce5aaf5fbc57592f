/* A cluster's file system at its worst, over a real folder. It has no locks. Each node keeps its
 * misses for five seconds. Any call may fail, before or after it has acted, and any process may be
 * paused or die before it. The processes are threads that take turns by a simulated clock, so a
 * seed decides everything. */
#pragma once

#include "common/store/posix.h"

enum {
    SHARED_FS_NODES = 8
};

/* A rule of the repository that the file system undoes, to show that the rule is needed. */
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
    uint64_t generation; /* of the lease that it believes it holds, or 0 */
    bool dead;           /* all its calls fail, until it clears this to start anew */
};

struct shared_fs {
    enum removed_rule removed;
    bool troubled;
    uint64_t now_ms;
    struct process *current;
    /* Told of each removal and rename beforehand. `to` is NULL for a removal. */
    void (*watch)(struct store *folder, const char *name, const char *to);
    unsigned calls, errors, pauses, deaths, stale_misses;
};

extern struct shared_fs shared_fs;

/* A folder, as the simulated file system shows it. */
struct store *shared_fs_open(const char *path);

/* Returns when all have ended. */
void shared_fs_run(struct process *processes, size_t count);

void shared_fs_sleep(uint64_t ms);

enum fate {
    WORKS,
    FAILS,
    FAILS_AFTER_DOING,
};

/* Lets others run, and draws what becomes of the process's next call. The calls that decide a race
 * get more of the trouble. */
enum fate next_fate(bool decisive);
