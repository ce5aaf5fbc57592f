/* The store of a folder that a client has named. */
#pragma once

#include "common/store/store.h"
#include "proto/client.pb-c.h"

/* Takes the descriptor that came with the message, even on failure. Does not block. */
int store_from_message(const Pb__Folder *message, int descriptor, struct store **out,
                       struct error *err);

/* The reverse, for a store that was made so. The message and the descriptor that it returns are
 * borrowed from the store. */
int store_to_message(const struct store *store, Pb__Folder *message);

/* The name of the one file in the folder that the message is for, or nothing. */
struct span folder_message_file(const Pb__Folder *message);

/* Sets *out to that name, which the caller frees, or to NULL. */
int folder_message_copy_file(const Pb__Folder *message, char **out, struct error *err);
