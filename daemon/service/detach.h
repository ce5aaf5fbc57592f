/* An embedded daemon must outlive the trainer that started it, and keep nothing of that trainer. */
#pragma once

#include "common/base/error.h"

/* Forks, and must be called before any thread exists. The parent never returns: it exits with 0
 * once the child has called detach_ready(), and with 1 if the child ends before that. */
int detach(struct error *err);

/* Moves standard error to the log, and lets the parent exit. */
void detach_ready(const char *log_path);

/* Each job's embedded daemon leaves a log and two lock files beside its socket. This removes those
 * of the daemons that have gone, and have logged nothing for a week. */
void detach_remove_old_files(const char *own_socket);
