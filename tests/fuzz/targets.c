#include "tests/fuzz/fuzz.h"

/* Each field is copied into a block of exactly its size, so that a read past its end is caught. */
static void each_field(struct span input, void (*fuzz)(struct span bytes)) {
    for (struct field field; field_next(&input, &field);) {
        uint8_t *copy = new_array(field.bytes.size, 1);
        INSIST(copy);
        fuzz((struct span){memcpy(copy, field.bytes.data, field.bytes.size), field.bytes.size});
        free(copy);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *target = getenv("DCPD_FUZZ_TARGET");
    struct span input = {data, size};
    INSIST(target);
    if (strcmp(target, "frames") == 0 || strcmp(target, "peers") == 0)
        fuzz_daemon(input);
    else if (strcmp(target, "values") == 0)
        each_field(input, fuzz_value);
    else if (strcmp(target, "config") == 0)
        each_field(input, fuzz_config);
    else
        fuzz_folder(input);
    return 0;
}
