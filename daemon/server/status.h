/* What `dcpctl status` shows. */
#pragma once

#include "daemon/daemon.h"

/* With the status, which it borrows, or else with an error. */
typedef void status_answer(void *context, Pb__Status *status, const struct error *err);

/* Answers at once. */
void status_report(struct daemon *daemon, status_answer *answer, void *context);
