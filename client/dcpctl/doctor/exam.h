/* What the doctor's checks share. */
#pragma once

#include "client/dcpctl/commands.h"
#include "client/include/dcp.h"

enum verdict {
    VERDICT_OK,
    VERDICT_SKIPPED,
    VERDICT_WARNING,
    VERDICT_FAULT,
};

struct exam {
    const struct arguments *arguments;
    json_t *findings;
    unsigned faults;
    dcp_client *client;   /* NULL if no daemon can be had */
    struct buffer folder; /* the doctor's own; empty if it cannot be made */
    bool has_gpu;
};

/* `cure` is NULL if all is well. */
void exam_note(struct exam *exam, const char *check, enum verdict verdict, const char *cure,
               const char *format, ...) __attribute__((format(printf, 5, 6)));

/* Saves or loads one tensor of bytes in the doctor's folder, and waits. */
int exam_move(struct exam *exam, bool save, void *data, uint64_t size, enum dcp_memory memory);

void check_connection(struct exam *exam);
void check_daemon(struct exam *exam); /* its release, limits and peers */
void check_folder(struct exam *exam, const char *parent);
void check_speed(struct exam *exam, uint64_t size);
void check_gpu(struct exam *exam);
void remove_folder(struct exam *exam);
