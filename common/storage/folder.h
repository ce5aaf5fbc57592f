/* Folders that own their descriptor and their texts. */
#pragma once

#include "common/storage/storage.h"
#include "proto/client.pb-c.h"

/* Takes the descriptor, even on failure. */
int folder_from_message(struct folder *folder, const Pb__Folder *message, int descriptor,
                        struct error *err);

int folder_duplicate(struct folder *copy, const struct folder *folder, struct error *err);

/* Does nothing to a zeroed one. */
void folder_free(struct folder *folder);

/* The name of the one file that the message is for, or nothing. */
struct span folder_message_file(const Pb__Folder *message);
