#include "client/lib/base/library.h"

#include "common/base/text.h"
#include "common/tensor/dtype.h"

struct error *last_error(void) {
    static _Thread_local struct error error;
    return &error;
}

int setting_duration(const char *variable, uint64_t fallback_ms, uint64_t *ms, struct error *err) {
    const char *text = getenv(variable);
    *ms = fallback_ms;
    int r = text && *text ? parse_duration(text, ms, err) : 0;
    if (r == 0 && *ms == 0)
        r = error_set(err, -EINVAL, "the time must be above zero");
    if (r < 0)
        error_prefix(err, "%s", variable);
    return r;
}

int dcp_parse_time(const char *text, uint64_t *ms) {
    return parse_duration(text, ms, last_error());
}

const char *dcp_last_error(void) {
    return last_error()->message;
}

const char *dcp_version(void) {
    return DCPD_VERSION;
}

int dcp_dtype_by_name(const char *name) {
    return (int)dtype_by_name(name);
}

const char *dcp_dtype_name(int dtype) {
    const struct dtype *found = dtype_get((unsigned)dtype);
    return found ? found->name : NULL;
}

size_t dcp_dtype_size(int dtype) {
    const struct dtype *found = dtype_get((unsigned)dtype);
    return found ? found->size : 0;
}

int dcp_parse_size(const char *text, uint64_t *bytes) {
    return parse_size(text, 0, bytes, last_error());
}
