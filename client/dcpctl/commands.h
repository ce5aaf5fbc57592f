/* dcpctl's commands. Each prints its result, or returns an error for main() to print. */
#pragma once

#include <jansson.h>

#include "common/base/text.h"
#include "common/net/frame.h"
#include "common/repo/reader.h"

struct arguments {
    VEC(char *) words; /* the command, and what follows it; a NULL comes after them */
    const char *address, *job;
    bool json, wait, stop;

    /* For an export. */
    const char *key, *dtype, *max_file_size, *mapping, *copy_from;
    VEC(char *) renames;
    bool assume_complete;

    /* For the doctor. */
    const char *size;
    VEC(char *) peers;
};

enum {
    EXIT_USAGE = 2
};

/* These return an exit code, or a negative errno. */
int command_status(const struct arguments *arguments, struct error *err);
int command_save(const struct arguments *arguments, struct error *err);
int command_flush(const struct arguments *arguments, struct error *err);
int command_doctor(const struct arguments *arguments, struct error *err);
int command_run(const struct arguments *arguments, struct error *err);
int command_list(const struct arguments *arguments, struct store *root, struct error *err);
int command_copy(const struct arguments *arguments, struct store *source, struct error *err);
int command_inspect(const struct arguments *arguments, struct store *folder,
                    const struct checkpoint_index *checkpoint_index, struct error *err);
int command_verify(const struct arguments *arguments, struct store *folder,
                   const struct checkpoint_index *checkpoint_index, struct error *err);
int command_export(const struct arguments *arguments, struct store *folder,
                   const struct checkpoint_index *checkpoint_index, struct error *err);
