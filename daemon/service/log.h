/* The log has one line for each event. It goes to the journal, with fields to search by, or else to
 * standard error. */
#pragma once

#include <stdint.h>
#include <syslog.h> /* the levels */

/* What an event is about. A number that is negative, like a job that is NULL, is left out. */
struct subject {
    const char *job;
    int64_t step, rank;
};

static inline struct subject about_step(const char *job, int64_t step) {
    return (struct subject){job, step, -1};
}

static inline struct subject about_job(const char *job) {
    return about_step(job, -1);
}

/* The line starts with the job's name. The text itself must name the step and the rank. */
void log_about(int level, struct subject subject, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#define log_line(level, ...) log_about(level, about_job(0), __VA_ARGS__)
