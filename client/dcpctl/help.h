#pragma once

#include <stdio.h>

/* For one command, or with NULL for all. */
void help_print(const char *command, FILE *out);
