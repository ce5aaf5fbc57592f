#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

#include "client/dcpctl/doctor/exam.h"
#include "client/dcpctl/output.h"
#include "client/lib/call.h"

static const char *const verdicts[] = {"ok", "skipped", "warning", "fault"};

void exam_note(struct exam *exam, const char *check, enum verdict verdict, const char *cure,
               const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    exam->faults += verdict == VERDICT_FAULT;
    json_array_append_new(exam->findings,
                          json_pack("{ss ss so ss?}", "check", check, "result", verdicts[verdict],
                                    "finding", json_text(span_of(text)), "cure", cure));
    if (exam->arguments->json)
        return;
    printf("%-10s  %-7s  ", check, verdicts[verdict]);
    print_escaped("", span_of(text));
    if (cure)
        printf("%-10s  %-7s  %s\n", "", "cure:", cure);
    fflush(stdout);
}

int exam_move(struct exam *exam, bool save, void *data, uint64_t size, enum dcp_memory memory) {
    const char *folder = buffer_text(&exam->folder);
    struct dcp_key key = dcp_name("pattern");
    dcp_state *state = NULL;
    dcp_request *request = NULL;
    int r = dcp_state_new(&state);
    if (r == 0)
        r = dcp_state_add_tensor(state, &key, 1, DCP_UINT8, 1, &size);
    if (r == 0)
        r = dcp_state_add_shard(state, 0, &(struct dcp_shard){.data = data, .memory = memory});
    if (r == 0)
        r = save ? dcp_save(exam->client, state, folder, 0, &request)
                 : dcp_load(exam->client, state, folder, 0, NULL, &request);
    r = call_finish(r, request);
    dcp_state_free(state);
    return r;
}

static volatile sig_atomic_t interrupted;

/* The folder is then removed. A second signal ends the program at once. */
static void interrupt(int signal) {
    interrupted = signal;
}

static void examine(struct exam *exam, uint64_t size) {
    const struct arguments *arguments = exam->arguments;
    check_connection(exam);
    struct sigaction action = {.sa_handler = interrupt, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    check_folder(exam, arguments->words.count > 1 ? arguments->words.at[1] : ".");
    if (!interrupted)
        check_speed(exam, size);
    if (!interrupted)
        check_gpu(exam);
    remove_folder(exam);
    if (!interrupted)
        check_daemon(exam);
    dcp_disconnect(exam->client);
}

int command_doctor(const struct arguments *arguments, struct error *err) {
    uint64_t size = 256 * MIB;
    if (arguments->size && parse_size(arguments->size, 0, &size, err) < 0) {
        error_prefix(err, "--size");
        return error_code(err);
    }
    struct exam exam = {.arguments = arguments, .findings = json_array()};
    examine(&exam, round_up(MAX(size, 1), sizeof(uint64_t)));
    int r = interrupted ? error_set(err, -EINTR, "interrupted") : 0;
    if (r == 0 && arguments->json)
        r = json_print(json_pack("{sb sO}", "healthy", !exam.faults, "checks", exam.findings), err);
    json_decref(exam.findings);
    if (r == 0 && exam.faults)
        r = error_set(err, -EIO, "found %u fault%s", exam.faults, exam.faults > 1 ? "s" : "");
    return r;
}
