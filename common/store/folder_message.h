/* Converts between a Folder message and a store. */
#pragma once

#include "common/store/store.h"
#include "proto/client.pb-c.h"

/* Takes the descriptor that came with the message, even on failure. Does not block. */
int store_from_message(const Pb__Folder *message, int descriptor, struct store **out,
                       struct error *err);

/* The reverse of store_from_message(). Returns the descriptor. The message and the descriptor are
 * borrowed from the store. */
int store_to_message(const struct store *store, Pb__Folder *message);

/* Returns the name of the one file in the folder that the message is for, or an empty span. */
struct span folder_message_file(const Pb__Folder *message);

/* Sets *out to a copy of folder_message_file(), which the caller frees, or to NULL if there is no
 * file. */
int folder_message_copy_file(const Pb__Folder *message, char **out, struct error *err);
