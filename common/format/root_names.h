/* What both ends know about the messages of a root. */
#pragma once

#include "common/base/message.h"
#include "common/base/text.h"
#include "proto/root.pb-c.h"

enum {
    PIN_MAX = 64
};

/* A pin's name becomes part of a file's. */
int pin_check(const char *pin, struct error *err);

/* A copy that borrows nothing. The message may be NULL. */
Pb__RootOptions root_options_of(const Pb__RootOptions *message);

/* Either may be NULL. */
bool root_calls_agree(const Pb__RootCall *a, const Pb__RootCall *b);

struct step_name {
    char text[32];
};

struct step_name step_name(int64_t step);

/* The step of a folder with this name, or -1. */
int64_t step_of_name(const char *name);
