/* A trial measures whether a trainer's shards are worth copying in the worker. The bus is just as
 * fast for the trainer itself, so the worker only adds the cost of opening and closing handles at
 * each call. */
#pragma once

#include "daemon/gpu/imports.h"

/* Opens the transfer's memory, times a short copy, and closes the memory again. Fails with
 * DECLINED_AS_SLOWER if the handles take over a tenth of the time of the whole copy. The devices
 * must be open. */
int trial_run(struct imports *imports, const Pb__Transfer *transfer, int socket, struct error *err);
