/* Packs and unpacks manifest.dcpd. docs/format.md has the layout. */
#pragma once

#include "common/format/checkpoint_index.h"
#include "common/format/slot.h"
#include "proto/manifest.pb-c.h"

#define MANIFEST_NAME "manifest.dcpd"

enum {
    FORMAT_VERSION = 1,
    /* This many bytes from the start are enough to identify the checkpoint. */
    MANIFEST_HEAD_MAX = 4096,
};

/* The packed sections that stay the same from save to save under one plan. */
struct plan_sections {
    struct buffer tree, shards, places;
};

void plan_sections_free(struct plan_sections *sections);

struct manifest_parts {
    struct checkpoint_id id;
    uint32_t world_size, block_size;
    const struct plan_sections *sections;
    const Pb__Files *files;
    const struct blobs *values;
};

/* Appends the manifest's bytes. Sets out->failed if memory runs out. */
void manifest_pack(const struct manifest_parts *parts, struct buffer *out);

/* A manifest that is taken apart, so that it can be packed again with other names for its files. It
 * borrows from the file's bytes, and points into itself. */
struct opened_manifest {
    struct manifest_parts parts;
    struct plan_sections sections;
    struct blobs values, names;
    void *messages[PB__SECTION__KIND__VALUES + 1];
};

/* `manifest` needs manifest_close() even on failure. */
int manifest_open(struct span file, struct opened_manifest *manifest, struct error *err);
void manifest_close(struct opened_manifest *manifest);

/* `start` is the first MANIFEST_HEAD_MAX bytes, or the whole of a shorter file. */
int manifest_read_id(struct span start, struct checkpoint_id *id, struct error *err);

/* On success the caller owns a reference to *out. */
int manifest_unpack(struct span file, struct checkpoint_index **out, struct error *err);
