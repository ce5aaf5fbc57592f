/* Errors are a negative errno for programs and a sentence for people. */
#pragma once

#include <errno.h>

struct error {
    int code; /* 0 or a negative errno */
    char message[1024];
};

void error_format(struct error *err, int code, int describe, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* Lets code that returns only an errno explain it. The next error_system() with that code on this
 * thread uses this text in the place of strerror()'s. Returns the code. */
int error_explain(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Puts context in front of the message. */
void error_prefix(struct error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Returns the code of an error that has been set, which is always negative. */
static inline int error_code(const struct error *err) {
    return err->code < 0 ? err->code : -EIO;
}

static inline int error_copy(struct error *err, const struct error *from) {
    *err = *from;
    return error_code(err);
}

/* These fill `err` and yield its code. error_system() appends the code's meaning, and the usual
 * cure where there is one. */
#define error_set(err, code, ...) (error_format(err, code, 0, __VA_ARGS__), error_code(err))
#define error_system(err, code, ...) (error_format(err, code, 1, __VA_ARGS__), error_code(err))
#define error_memory(err) error_set(err, -ENOMEM, "out of memory")
