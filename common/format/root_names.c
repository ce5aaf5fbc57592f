#include "common/format/root_names.h"

#include <inttypes.h>
#include <stdio.h>

int pin_check(const char *pin, struct error *err) {
    size_t size = strspn(pin, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-");
    if (size && size <= PIN_MAX && !pin[size])
        return 0;
    return error_set(err, -EINVAL,
                     "'%s' cannot name a pin; use 1 to %d letters, digits, '.', '_' and '-'",
                     show_text(span_of(pin)).text, PIN_MAX);
}

Pb__RootOptions root_options_of(const Pb__RootOptions *message) {
    Pb__RootOptions fresh = PB__ROOT_OPTIONS__INIT, options = message ? *message : fresh;
    options.base = fresh.base;
    return options;
}

bool root_calls_agree(const Pb__RootCall *a, const Pb__RootCall *b) {
    if (!a || !b)
        return a == b;
    return a->action == b->action && a->reading == b->reading && a->step == b->step &&
           span_equal(from_binary(a->snapshot), from_binary(b->snapshot));
}

struct step_name step_name(int64_t step) {
    struct step_name name;
    snprintf(name.text, sizeof name.text, "step-%" PRId64, step);
    return name;
}

int64_t step_of_name(const char *name) {
    int64_t step = text_matches(name, "step-#") ? strtoll(name + strlen("step-"), NULL, 10) : -1;
    return strcmp(name, step_name(step).text) == 0 ? step : -1;
}
