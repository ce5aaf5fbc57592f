/* Layouts as the messages of layout.proto. */
#pragma once

#include "common/tensor/layout.h"

/* A message that borrows from its layout and owns a few arrays. It points into itself, so it must
 * not be moved. */
struct layout_message {
    Pb__Layout layout;
    Pb__Tree tree;
    Pb__Blobs paths;
    Pb__Shards shards;
};

/* Needs layout_message_free() even when it fails for lack of memory. */
bool layout_to_message(const struct layout *layout, struct layout_message *message);
void layout_message_free(struct layout_message *message);

/* Appends a packed Layout; sets out->failed on failure. */
void layout_pack(const struct layout *layout, struct buffer *out);

/* These fill an empty layout. Read the tree before the shards. A NULL message counts as empty. */
int layout_read_tree(struct layout *layout, const Pb__Tree *tree, struct error *err);
int layout_read_shards(struct layout *layout, const Pb__Shards *shards, struct error *err);
int layout_unpack(struct layout *layout, struct span bytes, struct error *err);
