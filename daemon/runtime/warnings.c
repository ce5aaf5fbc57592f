#include "daemon/runtime/warnings.h"

#include <stdarg.h>
#include <stdio.h>

#include "daemon/service/log.h"

bool warn_once(struct member *member, enum warning_kind kind, const char *format, ...) {
    if (member->warned & kind)
        return false;
    member->warned |= kind;
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    buffer_add(&member->warnings, text, strlen(text) + 1);
    log_about(LOG_WARNING, about_job(member->job.name), "%s", text);
    return true;
}
