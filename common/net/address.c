#include "common/net/address.h"

#include <arpa/inet.h>
#include <glob.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/hash.h"
#include "common/base/machine.h"
#include "common/net/frame.h"

int address_parse(const char *text, struct sockaddr_un *address, struct error *err) {
    bool prefixed = strncmp(text, "unix:", 5) == 0;
    const char *path = prefixed ? text + 5 : text;
    if (!*path || (!prefixed && path[strcspn(path, ":/")] == ':'))
        return error_set(err, -EINVAL,
                         "'%s' is not a supported address; write unix:PATH or tcp:HOST:PORT", text);
    if (strlen(path) >= sizeof address->sun_path)
        return error_set(err, -ENAMETOOLONG,
                         "the socket path %s is longer than %zu bytes; choose a shorter one", path,
                         sizeof address->sun_path - 1);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path, path, strlen(path));
    return 0;
}

int host_port_parse(const char *text, struct host_port *out, struct error *err) {
    bool bracketed = *text == '[';
    const char *host = text + bracketed, *colon = strchr(text, ':');
    bool bare_ipv6 = !bracketed && colon && strchr(colon + 1, ':');
    size_t length = strcspn(host, bracketed ? "]" : bare_ipv6 ? "" : ":");
    const char *rest = host + length + (bracketed && host[length]);
    const char *port = rest + (*rest == ':');
    size_t digits = strspn(port, "0123456789");
    if (!length || length >= sizeof out->host || strcspn(host, " ,/") < length || port[digits] ||
        digits > 5 || (*rest == ':') != (digits > 0) || strtoul(port, NULL, 10) > UINT16_MAX)
        return error_set(err, -EINVAL, "'%s' is not an address; write it as HOST:PORT",
                         show_text(span_of(text)).text);
    *out = (struct host_port){"", ""};
    memcpy(out->host, host, length);
    memcpy(out->port, port, digits);
    return 0;
}

struct shown show_host_port(const char *host, const char *port) {
    struct shown shown;
    snprintf(shown.text, sizeof shown.text, strchr(host, ':') ? "[%.240s]:%.5s" : "%.240s:%.5s",
             host, port);
    return shown;
}

bool host_is_loopback(const char *host) {
    struct in_addr four;
    return strcmp(host, "localhost") == 0 || strcmp(host, "::1") == 0 ||
           (inet_pton(AF_INET, host, &four) == 1 && ntohl(four.s_addr) >> 24 == 127);
}

/* A number that is the same for processes that a scheduler ends together, and so for a launcher's
 * restarts. It includes the host and the PID namespace, since the folder of the sockets may be
 * shared among containers, or even among hosts. */
static uint64_t job_identity(void) {
    char text[4096] = "";
    gethostname(text, 255);
    const char *job = getenv("SLURM_JOB_ID"), *step = getenv("SLURM_STEP_ID");
    size_t used = strlen(text);
    used += (size_t)snprintf(text + used, 200, " %.64s %.64s %" PRIx64 " ", job ? job : "",
                             step ? step : "", machine_pid_space());
    /* Slurm gives each task of a step a cgroup of its own. */
    FILE *groups = job && step ? NULL : fopen(process_file(0, "cgroup").text, "re");
    if (groups) {
        used += fread(text + used, 1, sizeof text - used, groups);
        fclose(groups);
    }
    return hash_short((struct span){(const uint8_t *)text, used});
}

int address_default(enum daemon_kind kind, struct sockaddr_un *address, struct error *err) {
    /* XDG_RUNTIME_DIR is not used, since it is removed at logout while training goes on. */
    char usual[32], text[PATH_MAX];
    snprintf(usual, sizeof usual, "/tmp/dcpd-%u", geteuid());
    const char *folder = getenv("DCPD_RUNTIME_DIR");
    if (!folder || !*folder)
        folder = usual;

    struct stat status;
    if ((mkdir(folder, 0700) < 0 && errno != EEXIST) ||
        (folder == usual ? lstat : stat)(folder, &status) < 0)
        return error_system(err, -errno, "creating dcpd's folder %s (DCPD_RUNTIME_DIR)", folder);
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & 022))
        return error_set(err, -EPERM,
                         "%s must be a folder that only this user can write to; remove it, or set "
                         "DCPD_RUNTIME_DIR to another",
                         folder);
    /* Releases that cannot talk to each other get separate embedded daemons. */
    if (kind == DAEMON_EMBEDDED)
        snprintf(text, sizeof text, "unix:%s/embedded-%d-%012" PRIx64 ".sock", folder, PROTOCOL,
                 job_identity() >> 16);
    else if (kind == DAEMON_TETHERED)
        snprintf(text, sizeof text, "unix:%s/run-%d-%04x.sock", folder, getpid(),
                 (unsigned)(random_u64() & 0xffff));
    else
        snprintf(text, sizeof text, "unix:%s/dcpd.sock", folder);
    return address_parse(text, address, err);
}

bool address_of_unit(struct sockaddr_un *address) {
    const char *chosen = getenv("DCPD_RUNTIME_DIR");
    glob_t found;
    if ((chosen && *chosen) || glob("/run/dcpd/*.sock", 0, NULL, &found) != 0)
        return false;
    /* A unit may name its user in several ways, but the socket's owner is that user. */
    bool own = false;
    for (size_t i = 0; !own && i < found.gl_pathc; i++) {
        struct stat status;
        struct error ignored;
        own = lstat(found.gl_pathv[i], &status) == 0 && status.st_uid == geteuid() &&
              address_parse(found.gl_pathv[i], address, &ignored) == 0;
    }
    globfree(&found);
    return own;
}

int address_check_peer(int socket, bool or_root, pid_t *pid, struct error *err) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return error_system(err, -errno, "reading the peer's credentials");
    if (peer.uid != geteuid() && !(or_root && peer.uid == 0))
        return error_set(err, -EACCES,
                         "a dcpd serves one user, but users %u and %u met on its socket; give "
                         "each their own daemon",
                         peer.uid, geteuid());
    if (pid)
        *pid = peer.pid;
    return 0;
}
