/* A store whose operation fails when the countdown reaches 0. After a crash, every later one fails
 * too. */
#pragma once

#include "common/store/posix.h"

extern enum fault_mode {
    FAIL_ONCE,
    CRASH,
    FAIL_AFTER_DOING
} mode;
extern int countdown;

/* Returns a store for the same folder that injects the faults. */
struct store *faulty_store(struct store *folder);

size_t count_files(struct store *folder);
