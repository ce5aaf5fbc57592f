/* The names of steps and pins, and helpers for the messages of a root. Both libdcp and the daemon
 * use them. */
#pragma once

#include "common/base/message.h"
#include "common/base/text.h"
#include "proto/root.pb-c.h"

enum {
    PIN_MAX = 64
};

/* Fails unless the pin's name can be part of a file name. */
int pin_check(const char *pin, struct error *err);

/* Returns a copy that borrows nothing. The message may be NULL. */
Pb__RootOptions root_options_of(const Pb__RootOptions *message);

/* Whether two ranks' calls ask for the same thing. Either may be NULL. */
bool root_calls_agree(const Pb__RootCall *a, const Pb__RootCall *b);

struct step_name {
    char text[32];
};

struct step_name step_name(int64_t step);

/* Returns the step of a folder with this name, or -1. */
int64_t step_of_name(const char *name);
