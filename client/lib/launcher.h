/* Reads what launchers tell a rank through its environment. */
#pragma once

#include "common/base/text.h"

/* The name or address under which the job's other nodes reach this one. */
struct shown launcher_own_host(void);
