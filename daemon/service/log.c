#include "daemon/service/log.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "common/base/text.h"
#include "daemon/service/systemd.h"

struct fields {
    struct iovec at[6];
    struct shown texts[6];
    int count;
};

static void add_field(struct fields *fields, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

static void add_field(struct fields *fields, const char *format, ...) {
    char *text = fields->texts[fields->count].text;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof fields->texts->text, format, arguments);
    va_end(arguments);
    fields->at[fields->count++] = (struct iovec){text, strlen(text)};
}

void log_about(int level, struct subject subject, const char *format, ...) {
    static const char key[] = "MESSAGE=";
    char text[2048], stamp[32];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    struct buffer line = {0};
    buffer_print(&line, key);
    if (subject.job)
        buffer_print(&line, "job %s: ", subject.job);
    buffer_add_escaped(&line, span_of(text));

    struct fields fields = {.at = {{line.at, line.count}}, .count = 1};
    add_field(&fields, "PRIORITY=%d", level);
    add_field(&fields, "SYSLOG_IDENTIFIER=dcpd");
    if (subject.job)
        add_field(&fields, "DCPD_JOB=%s", subject.job);
    if (subject.step >= 0)
        add_field(&fields, "DCPD_STEP=%" PRId64, subject.step);
    if (subject.rank >= 0)
        add_field(&fields, "DCPD_RANK=%" PRId64, subject.rank);
    if (line.failed || !systemd_journal(fields.at, fields.count)) {
        time_t now = time(NULL);
        struct tm parts;
        strftime(stamp, sizeof stamp, "%FT%TZ", gmtime_r(&now, &parts));
        fprintf(stderr, "%s %s\n", stamp, line.failed ? text : buffer_text(&line) + strlen(key));
    }
    buffer_free(&line);
}
