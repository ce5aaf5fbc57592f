/* dcpctl's commands. Each prints its result, or returns an error for main() to print. */
#pragma once

#include <jansson.h>

#include "common/base/text.h"
#include "common/storage/reader.h"
#include "proto/frame.h"

struct arguments {
    const char *folder;
    const char *address, *job;
    bool json, wait, stop;

    /* For an export. */
    const char *out, *key, *dtype, *max_file_size, *mapping, *copy_from;
    VEC(char *) renames;
};

/* On success the caller frees `answer`: a Status if that was asked for, or else a saved Outcome. */
int ask_daemon(const struct arguments *arguments, const Pb__ToDaemon *message,
               Pb__FromDaemon **answer, struct error *err);

int command_save(const struct arguments *arguments, struct error *err);
int command_flush(const struct arguments *arguments, struct error *err);
int command_status(const struct arguments *arguments, struct error *err);
int command_inspect(const struct arguments *arguments, const struct folder *folder,
                    const struct catalogue *catalogue, struct error *err);
int command_verify(const struct arguments *arguments, const struct folder *folder,
                   const struct catalogue *catalogue, struct error *err);
int command_export(const struct arguments *arguments, const struct folder *folder,
                   const struct catalogue *catalogue, struct error *err);
