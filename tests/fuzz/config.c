#include "daemon/config/file.h"
#include "daemon/config/options.h"
#include "tests/fuzz/fuzz.h"

void fuzz_config(struct span bytes) {
    struct options options = {0};
    struct buffer text = {0};
    struct error err;
    buffer_add(&text, bytes.data, bytes.size);
    if (config_parse(&options.settings, &text, "/dcpd.conf", (struct config_user){"ada", 1000},
                     &err) < 0)
        INSIST(strstr(err.message, "/dcpd.conf"));
    else if (options_settle(&options, &err) == 0)
        options_check_guards(&options, &err);
    buffer_free(&text);
    options_free(&options);
}
