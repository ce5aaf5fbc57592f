/* Makes one call of a test build of a program fail. The test sets the trap in the file "trap" of
 * the folder $DCPD_TEST_FAULTS, which the test and the program both map.
 * tests/system/support/programs.py is the test's side. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct trap {
    _Atomic int64_t countdown; /* the call that takes it to 0 fails */
    int32_t code;              /* an errno; 0 for a transfer that does only a part */
    int32_t after_doing;       /* the call has its effect all the same */
    char calls[240];           /* the calls that count, each between spaces */
    char struck[32];
};

/* Returns the trap if this call is the one to fail, or else NULL. */
const struct trap *trap_strikes(const char *call);

/* Opens a file in $DCPD_TEST_FAULTS. Returns -1 unless the test has made it. */
int rig_open(const char *name, int flags);
