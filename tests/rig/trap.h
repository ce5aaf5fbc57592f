/* Makes one call of a rigged program fail. The test sets the trap in the file "trap" of the folder
 * $DCPD_TEST_FAULTS, which both have mapped; tests/system/support/programs.py is its side. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct trap {
    _Atomic int64_t countdown; /* the call that takes it to 0 is struck */
    int32_t code;              /* an errno; 0 for a transfer that does only a part */
    int32_t after_doing;       /* the call has its effect all the same */
    char calls[240];           /* those that count, each between spaces */
    char struck[32];
};

/* The trap if it strikes this call, or NULL. */
const struct trap *trap_strikes(const char *call);

/* Opens a file of that folder. -1 unless the test has made it. */
int rig_open(const char *name, int flags);
