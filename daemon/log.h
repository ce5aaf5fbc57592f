/* One line an event, to standard error. */
#pragma once

void log_line(const char *format, ...) __attribute__((format(printf, 1, 2)));
