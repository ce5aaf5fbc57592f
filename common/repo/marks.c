#include "common/repo/marks.h"

#include <stdio.h>

#include "common/format/root_names.h"

#define PIN_START "pin-"
#define DAMAGE_START "damaged-"
#define MARK_END ".dcpd"

struct file_name pin_mark(const char *pin) {
    struct file_name name;
    snprintf(name.text, sizeof name.text, PIN_START "%.*s" MARK_END, PIN_MAX, pin);
    return name;
}

struct span pin_of_mark(const char *name) {
    struct span whole = span_of(name);
    if (!span_starts_with(whole, span_of(PIN_START)) || !span_ends_with(whole, MARK_END))
        return (struct span){0};
    whole.size -= strlen(MARK_END);
    return span_from(whole, strlen(PIN_START));
}

struct file_name damage_mark(struct checkpoint_id id) {
    struct file_name name;
    snprintf(name.text, sizeof name.text, DAMAGE_START "%s" MARK_END, tag_text(id).text);
    return name;
}

bool is_damage_mark(const char *name) {
    return text_matches(name, DAMAGE_START "%%" MARK_END);
}
