/* Fuzzing. Every input is a sequence of fields in protobuf's wire format, so that one mutator
 * serves all targets and keeps nested messages whole. $DCPD_FUZZ_TARGET names the target. */
#pragma once

#include <stdio.h>

#include "common/base/vec.h"

enum wire_type {
    WIRE_VARINT = 0,
    WIRE_FIXED64 = 1,
    WIRE_BYTES = 2,
    WIRE_FIXED32 = 5,
};

struct field {
    uint32_t number;
    enum wire_type type;
    uint64_t value;    /* of a varint */
    struct span bytes; /* of any other */
};

/* These take the first varint or field off `rest`. They return false at the end, or if it is
 * malformed. */
bool varint_next(struct span *rest, uint64_t *value);
bool field_next(struct span *rest, struct field *field);
void varint_append(struct buffer *out, uint64_t value);
void field_append(struct buffer *out, const struct field *field);

/* The fields of an input for the daemon. */
enum daemon_step {
    STEP_MESSAGE = 1,   /* a ToDaemon */
    STEP_OTHER_MESSAGE, /* the same, on a second connection */
    STEP_REPORT,
    STEP_ORDER,
    STEP_SNAPSHOT_REQUEST,
    STEP_PACKET,
    STEP_BYTES, /* on the first connection, as they are */
    STEP_TIME,  /* milliseconds pass */
};

/* The fields of an input that is a checkpoint's folder. */
enum folder_part {
    PART_FILE = 1,      /* its name is field 1, and its bytes field 2 */
    PART_MANIFEST_HEAD, /* without its sections, whose sizes and checksums are made to fit */
    PART_FIRST_SECTION, /* and the others follow, by kind */
};

void fuzz_daemon(struct span input);
void fuzz_folder(struct span input);
/* These targets get each field of an input by itself. */
void fuzz_value(struct span bytes);
void fuzz_config(struct span bytes);

#define INSIST(condition)                                                       \
    do {                                                                        \
        if (!(condition)) {                                                     \
            fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition); \
            abort();                                                            \
        }                                                                       \
    } while (0)

/* libFuzzer's interface. Without that library, driver.c takes its place. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);
