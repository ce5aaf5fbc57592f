/* Warnings for a job's user. Each goes to the log, and to a trainer with its next save's outcome.
 */
#pragma once

#include "daemon/core/member/member.h"

enum warning_kind {
    WARNING_OF_WAITING = 1,
    WARNING_OF_RETENTION = 2,
    WARNING_OF_MEMORY = 4,
    WARNING_OF_PINNING = 8,
};

/* A job gets one warning of each kind. Returns false if it has had this kind before. */
bool warn_once(struct member *member, enum warning_kind kind, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
