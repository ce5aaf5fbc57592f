/* Reads dcpd's own checkpoints. Every function here blocks. */
#pragma once

#include "common/source/files.h"

/* The contents of dcpd's .metadata, called the marker. Programs such as torchtitan take a folder
 * without that file for abandoned. It is a pickle that names a module which cannot exist, so
 * PyTorch's reader fails with these words. */
#define NATIVE_MARKER \
    "cdcpd wrote this checkpoint, so load it with dcpd and not with PyTorch\nmetadata\n."

int native_stamp(struct store *store, struct checkpoint_stamp *stamp, struct error *err);
int native_read_manifest(struct store *store, struct buffer *out, struct error *err);
int native_open(struct store *store, struct checkpoint_index **out, struct error *err);

enum metadata_kind {
    METADATA_OF_PYTORCH,
    METADATA_MARKER,
};

/* Returns the kind of the folder's .metadata, or a negative errno. `status` may be NULL. */
int native_find_marker(struct store *store, struct object_status *status);

/* Whether dcpd wrote this safetensors file as a shard file. */
bool native_has_mark(struct store *store, const char *name);

/* Whether this file comes from one of dcpd's saves, finished or not. */
bool native_owns(struct store *store, const char *name);
