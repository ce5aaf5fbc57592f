#include "client/dcpctl/doctor/context.h"

#include <stdarg.h>

#include "client/dcpctl/output.h"
#include "client/lib/request.h"

static const char *const verdicts[] = {"ok", "skipped", "warning", "fault"};

void doctor_report(struct doctor *doctor, const char *check, enum verdict verdict, const char *cure,
                   const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    doctor->faults += verdict == VERDICT_FAULT;
    json_array_append_new(doctor->findings,
                          json_pack("{ss ss so ss?}", "check", check, "result", verdicts[verdict],
                                    "finding", json_text(span_of(text)), "cure", cure));
    if (doctor->arguments->json)
        return;
    printf("%-10s  %-7s  ", check, verdicts[verdict]);
    print_escaped("", span_of(text));
    if (cure)
        printf("%-10s  %-7s  %s\n", "", "cure:", cure);
    fflush(stdout);
}

int doctor_transfer(struct doctor *doctor, bool save, void *data, uint64_t size,
                    enum dcp_memory memory) {
    const char *folder = buffer_text(&doctor->folder);
    struct dcp_key key = dcp_name("pattern");
    dcp_state *state = NULL;
    dcp_request *request = NULL;
    int r = dcp_state_new(&state);
    if (r == 0)
        r = dcp_state_add_tensor(state, &key, 1, DCP_UINT8, 1, &size);
    if (r == 0)
        r = dcp_state_add_shard(state, 0, &(struct dcp_shard){.data = data, .memory = memory});
    if (r == 0)
        r = save ? dcp_save(doctor->client, state, folder, 0, &request)
                 : dcp_load(doctor->client, state, folder, 0, NULL, &request);
    r = request_wait_and_free(r, request);
    dcp_state_free(state);
    return r;
}
