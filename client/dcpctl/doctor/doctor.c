#include <signal.h>
#include <stdio.h>

#include "client/dcpctl/doctor/checks.h"
#include "client/dcpctl/output.h"

static volatile sig_atomic_t interrupted;

/* After a signal, the doctor still removes its folder. A second signal ends the program at once. */
static void interrupt(int signal) {
    interrupted = signal;
}

static void run_checks(struct doctor *doctor, uint64_t size) {
    const struct arguments *arguments = doctor->arguments;
    check_connection(doctor);
    struct sigaction action = {.sa_handler = interrupt, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    check_folder(doctor, arguments->words.count > 1 ? arguments->words.at[1] : ".");
    if (!interrupted)
        check_speed(doctor, size);
    if (!interrupted)
        check_gpu(doctor);
    remove_folder(doctor);
    if (!interrupted)
        check_daemon(doctor);
    dcp_disconnect(doctor->client);
}

int command_doctor(const struct arguments *arguments, struct error *err) {
    uint64_t size = 256 * MIB;
    if (arguments->size && parse_size(arguments->size, 0, &size, err) < 0) {
        error_prefix(err, "--size");
        return error_code(err);
    }
    struct doctor doctor = {.arguments = arguments, .findings = json_array()};
    run_checks(&doctor, round_up(MAX(size, 1), sizeof(uint64_t)));
    int r = interrupted ? error_set(err, -EINTR, "interrupted") : 0;
    if (r == 0 && arguments->json)
        r = json_print(json_pack("{sb sO}", "healthy", !doctor.faults, "checks", doctor.findings),
                       err);
    json_decref(doctor.findings);
    if (r == 0 && doctor.faults)
        r = error_set(err, -EIO, "found %u fault%s", doctor.faults, doctor.faults > 1 ? "s" : "");
    return r;
}
