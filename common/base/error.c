#include "common/base/error.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static const char *cure(int code) {
    switch (-code) {
    case ENOSPC:
    case EDQUOT:
        return "; free some space or choose another folder";
    case EACCES:
    case EPERM:
    case EROFS:
        return "; check the permissions or choose another folder";
    case EMFILE:
        return "; raise the limit on open files (ulimit -n)";
    default:
        return "";
    }
}

static _Thread_local struct {
    int code;
    char text[384];
} explanation;

int error_explain(int code, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(explanation.text, sizeof explanation.text, format, args);
    va_end(args);
    return explanation.code = code;
}

void error_format(struct error *err, int code, int describe, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    err->code = code;
    if (!describe)
        return;
    char text[128];
    size_t used = strlen(err->message);
    bool explained = code && explanation.code == code;
    snprintf(err->message + used, sizeof err->message - used, ": %s%s",
             explained ? explanation.text : strerror_r(-code, text, sizeof text),
             explained ? "" : cure(code));
    explanation.code = 0;
}

void error_prefix(struct error *err, const char *format, ...) {
    char text[sizeof err->message];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    strncat(text, ": ", sizeof text - strlen(text) - 1);
    size_t used = strlen(text), kept = strnlen(err->message, sizeof text - used - 1);
    memmove(err->message + used, err->message, kept);
    memcpy(err->message, text, used);
    err->message[used + kept] = '\0';
}
