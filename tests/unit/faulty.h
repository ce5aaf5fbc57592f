/* Storage whose operation fails when the countdown reaches 0. After a crash, every later one fails
 * too. */
#pragma once

#include "common/storage/storage.h"

extern enum fault_mode {
    FAIL_ONCE,
    CRASH,
    FAIL_AFTER_DOING
} mode;
extern int countdown;

struct storage faulty_storage(void);

size_t count_files(struct folder folder);
