/* An embedded daemon must outlive the trainer that started it, and keep nothing of that trainer. */
#pragma once

#include "common/base/error.h"

/* Forks, before any thread exists. The first process never returns: it exits with 0 once the second
 * has called detach_ready(), and with 1 if that ends before. */
int detach(struct error *err);

/* Moves standard error to the log, and lets the first process exit. */
void detach_ready(const char *log_path);

/* Each job's embedded daemon leaves a log and two lock files beside its socket. This removes those
 * of the daemons that have gone, and have logged nothing for a week. */
void detach_remove_old_files(const char *own_socket);
