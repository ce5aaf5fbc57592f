/* dcpd's own checkpoints as a source. */
#pragma once

#include "common/source/source.h"

int native_stamp(const struct folder *folder, struct checkpoint_stamp *stamp, struct error *err);
int native_open(const struct folder *folder, struct catalogue **out, struct error *err);

/* Whether dcpd wrote this safetensors file as a shard file. */
bool native_has_mark(const struct folder *folder, const char *name);

/* Whether a save of dcpd's, finished or not, has left this file. */
bool native_owns(const struct folder *folder, const char *name);
