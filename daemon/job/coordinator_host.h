/* Carries out the actions of a coordinator in this daemon: its messages, and its work on storage.
 * The host's context is the job's link. */
#pragma once

#include "daemon/core/coordinator/coordinator.h"

extern const struct coordinator_host job_coordinator_host;
