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

struct doctor {
    const struct arguments *arguments;
    json_t *findings;
    unsigned faults;
    dcp_client *client;   /* NULL if no daemon could be reached or started */
    struct buffer folder; /* the doctor's temporary folder; empty if it could not be made */
    bool has_gpu;
};

/* Records a finding, and prints it unless the output is JSON. `cure` is NULL if all is well. */
void doctor_report(struct doctor *doctor, const char *check, enum verdict verdict, const char *cure,
                   const char *format, ...) __attribute__((format(printf, 5, 6)));

/* Saves or loads one tensor of bytes in the doctor's folder, and waits. */
int doctor_transfer(struct doctor *doctor, bool save, void *data, uint64_t size,
                    enum dcp_memory memory);
