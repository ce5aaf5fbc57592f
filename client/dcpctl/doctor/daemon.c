/* The checks of the daemon: its socket, release, limits and peers. */
#include <inttypes.h>
#include <sys/resource.h>

#include "client/dcpctl/daemons.h"
#include "client/dcpctl/doctor/checks.h"
#include "client/dcpctl/output.h"
#include "client/lib/client.h"

enum {
    FILES_WANTED = 16384, /* a load holds open every file that it reads */
    DAY_S = 86400,
    EXPIRY_NOTICE_S = 30 * DAY_S,
    SKEW_S = 60,
};

static const char *daemon_socket_cure(int code) {
    switch (-code) {
    case EACCES:
    case EPERM:
        return "use this user's own daemon: `systemctl enable --now dcpd@USER.socket`, or unset "
               "DCPD_ADDRESS";
    case EPROTONOSUPPORT:
        return "install one release of the daemon and of dcpctl, and restart the daemon";
    case ETIMEDOUT:
        return "see whether the daemon is stopped or swapping, and restart it";
    case ENOENT:
    case ECONNREFUSED:
        return "start the daemon, or correct DCPD_ADDRESS or DCPD_PROGRAM";
    default:
        return "correct what is named; `dcpd --check-config` and the daemon's log say more";
    }
}

void check_connection(struct doctor *doctor) {
    struct dcp_options options = dcp_default_options();
    options.job = "dcpctl-doctor";
    options.address = doctor->arguments->address;
    int r = dcp_connect(&options, &doctor->client);
    if (r < 0) {
        doctor_report(doctor, "socket", VERDICT_FAULT, daemon_socket_cure(r), "%s",
                      dcp_last_error());
        return;
    }
    const struct daemon_socket *connection = &doctor->client->connection;
    doctor_report(doctor, "socket", VERDICT_OK, NULL, "%s answers at %s:%s%s",
                  connection->daemon.text, connection->over_tcp ? "tcp" : "unix",
                  connection->over_tcp ? connection->tcp_address.text
                                       : connection->address.sun_path,
                  connection->embedded ? "; it is an embedded one, since no service runs" : "");
}

static void check_release(struct doctor *doctor, const Pb__Status *status) {
    struct shown version = show_text(from_binary(status->version));
    int order = strverscmp(version.text, DCPD_VERSION);
    if (status->setup->replaced)
        doctor_report(doctor, "versions", VERDICT_WARNING,
                      status->setup->embedded ? "none is needed: it exits when it is idle"
                                              : "restart the daemon, to run what is installed",
                      "dcpd %s is running, but its file has been replaced since", version.text);
    else if (order)
        doctor_report(doctor, "versions", VERDICT_WARNING,
                      order < 0 ? "upgrade the daemon, and restart it" : "upgrade dcpctl",
                      "dcpd is %s and dcpctl is " DCPD_VERSION, version.text);
    else
        doctor_report(doctor, "versions", VERDICT_OK, NULL,
                      "dcpd and dcpctl are both " DCPD_VERSION);
}

static void check_limits(struct doctor *doctor, const Pb__Status *status) {
    const Pb__Status__Setup *setup = status->setup;
    size_t before = json_array_size(doctor->findings);
    if (setup->open_files < FILES_WANTED)
        doctor_report(
            doctor, "limits", VERDICT_WARNING,
            "raise LimitNOFILE in its unit, or `ulimit -Hn` where it is started, to 16384 or "
            "more",
            "the daemon may open %" PRIu64 " files, too few to load what many ranks have saved",
            setup->open_files);
    if (doctor->has_gpu && setup->locked_memory < status->memory_limit)
        doctor_report(
            doctor, "limits", VERDICT_WARNING,
            "set LimitMEMLOCK=infinity in its unit, or `ulimit -l unlimited` where it is "
            "started",
            "the daemon may lock %s of memory, which may keep it from pinning staging buffers",
            show_size(setup->locked_memory).text);
    if (status->memory_limit > setup->machine_memory / 10 * 9)
        doctor_report(doctor, "limits", VERDICT_WARNING, "lower `memory` (DCPD_MEMORY)",
                      "staging buffers may take %s of the %s that the machine or cgroup has, and "
                      "leave trainers none",
                      show_size(status->memory_limit).text, show_size(setup->machine_memory).text);
    if (json_array_size(doctor->findings) == before)
        doctor_report(doctor, "limits", VERDICT_OK, NULL,
                      "%s of %s for staging buffers, and %" PRIu64 " open files",
                      show_size(status->memory_limit).text, show_size(setup->machine_memory).text,
                      setup->open_files);
}

static void check_trust(struct doctor *doctor, const Pb__Status__Setup *setup) {
    uint64_t expiry = setup->certificate_expiry;
    if (expiry && expiry < setup->time + EXPIRY_NOTICE_S)
        doctor_report(doctor, "peers", expiry <= setup->time ? VERDICT_FAULT : VERDICT_WARNING,
                      "issue a new certificate, and restart the daemon",
                      "this node's certificate is valid only until %s",
                      show_date(1000 * expiry).text);
    if (setup->insecure_peers && !expiry)
        doctor_report(doctor, "peers", VERDICT_WARNING, "set tls-ca, tls-cert and tls-key",
                      "insecure-peers is on: whoever can reach the port can join a job");
}

static void check_members(struct doctor *doctor, const Pb__Status__Job *job) {
    for (size_t i = 0; job->connected && i < job->n_members; i++)
        if (job->members[i]->lost)
            doctor_report(doctor, "peers", VERDICT_FAULT, "check that node's daemon and network",
                          "job %s has lost node %s", show_text(from_binary(job->name)).text,
                          show_text(from_binary(job->members[i]->node)).text);
}

static void judge_peer(struct doctor *doctor, const char *address, const Pb__Status *own,
                       const Pb__Status *peer) {
    struct shown version = show_text(from_binary(peer->version));
    bool older = strverscmp(version.text, show_text(from_binary(own->version)).text) < 0;
    if (!span_equal(from_binary(peer->version), from_binary(own->version)))
        doctor_report(
            doctor, "peers", VERDICT_FAULT,
            older ? "upgrade that node's daemon" : "upgrade this node's daemon",
            "%s runs another release, dcpd %s; the daemons of a job must run the same one", address,
            version.text);
    else if (peer->setup && llabs((long long)peer->setup->time - time(NULL)) > SKEW_S)
        doctor_report(doctor, "peers", VERDICT_WARNING, "run NTP on both nodes",
                      "the clock of %s is over a minute from this node's", address);
    else
        doctor_report(doctor, "peers", VERDICT_OK, NULL, "%s is node %s, with dcpd %s", address,
                      show_text(from_binary(peer->node)).text, version.text);
}

static void check_peer(struct doctor *doctor, struct daemon_socket *connection,
                       const Pb__Status *own, char *address) {
    Pb__Probe probe = PB__PROBE__INIT;
    Pb__FromDaemon *answer;
    struct error err;
    probe.address = address;
    if (daemon_request(connection, TO_DAEMON(1, PROBE, probe, &probe), &answer, &err) != 0) {
        doctor_report(
            doctor, "peers", VERDICT_FAULT,
            "check that its daemon runs with peer-listen, that the port is open, that both "
            "certificates are from one authority, and that the peer's names this address",
            "%s: %s", address, err.message);
        return;
    }
    judge_peer(doctor, address, own, answer->status);
    message_free(answer);
}

static void check_peers(struct doctor *doctor, struct daemon_socket *connection,
                        const Pb__Status *status) {
    size_t before = json_array_size(doctor->findings);
    check_trust(doctor, status->setup);
    for (size_t i = 0; i < status->n_jobs; i++)
        check_members(doctor, status->jobs[i]);
    for (size_t i = 0; i < doctor->arguments->peers.count; i++)
        check_peer(doctor, connection, status, doctor->arguments->peers.at[i]);
    if (json_array_size(doctor->findings) == before)
        doctor_report(doctor, "peers", VERDICT_SKIPPED, NULL, "%s",
                      status->setup->peer_listen.len
                          ? "name other nodes with --peer"
                          : "the daemon has no peer-listen, so each job opens a port of its own");
}

void check_daemon(struct doctor *doctor) {
    Dcpd__StatusRequest request = DCPD__STATUS_REQUEST__INIT;
    Pb__FromDaemon *answer = NULL;
    struct daemon_socket connection;
    struct error err;
    if (!doctor->client)
        return;
    int opened = daemon_socket_open(&connection, doctor->arguments->address, false,
                                    &(Pb__Hello)PB__HELLO__INIT, &err);
    int r = opened;
    if (r == 0 && (r = daemon_request(&connection, TO_DAEMON(1, STATUS, status, &request), &answer,
                                      &err)) == 0) {
        if (answer->status->setup) {
            check_release(doctor, answer->status);
            check_limits(doctor, answer->status);
            check_peers(doctor, &connection, answer->status);
        } else {
            r = daemon_socket_explain_error(&connection, -EBADMSG, &err);
        }
        message_free(answer);
    }
    if (r < 0)
        doctor_report(doctor, "socket", VERDICT_FAULT, daemon_socket_cure(r), "%s", err.message);
    if (opened == 0)
        daemon_socket_close(&connection);
}
