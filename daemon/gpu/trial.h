/* Whether a trainer's shards are worth copying in the worker. The bus is as quick for the trainer
 * itself, so all that the worker adds is the opening and closing of handles, for each call. */
#pragma once

#include "daemon/gpu/imports.h"

/* Opens the transfer's memory, times a short copy, and closes it again. Fails with
 * DECLINED_AS_SLOWER if the handles take over a tenth of the time of the whole copy. The devices
 * are open. */
int trial_run(struct imports *imports, const Pb__Transfer *transfer, int socket, struct error *err);
