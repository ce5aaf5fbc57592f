#pragma once

#include <stdio.h>

/* Prints the help of one command, or of all commands if `command` is NULL. */
void help_print(const char *command, FILE *out);
