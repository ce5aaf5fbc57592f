/* Runs a whole daemon in this process, and feeds it an input's steps one after the other. Whatever
 * the steps were, the daemon must then stop in time, and leak neither memory nor a descriptor. */
#include "daemon/daemon.h"

#include <fcntl.h>
#include <ftw.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/format/root_names.h"
#include "daemon/core/member/snapshot_list.h"
#include "daemon/rpc/peers.h"
#include "daemon/server/client.h"
#include "daemon/snapshot/request.h"
#include "proto/peer.pb-c.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/mocks.h"

enum {
    STEPS_MAX = 200,
    SETTLE_US = 200000,
    STOP_US = 30000000,
};
#define OVER_A_YEAR_MS ((uint64_t)400 * 24 * 3600 * 1000)

struct harness {
    struct daemon daemon;
    char path[32];
    int folder, sockets[2];
    uint64_t reported; /* bytes in the other member's stream */
};

/* Runs the loop until the workers have nothing to do, or are waiting for something. */
static void run_until_idle(struct harness *harness) {
    uint64_t until = now_us() + SETTLE_US;
    for (unsigned idle_runs = 0; idle_runs < 2 && now_us() < until; sched_yield()) {
        uv_run(&harness->daemon.node.loop, UV_RUN_NOWAIT);
        mock_coordinator_reply((struct span){0});
        idle_runs = workers_idle(harness->daemon.node.workers) ? idle_runs + 1 : 0;
    }
    char discarded[65536];
    for (size_t i = 0; i < COUNT_OF(harness->sockets); i++)
        while (recv(harness->sockets[i], discarded, sizeof discarded, 0) > 0)
            continue;
}

static void pass_time(struct harness *harness, uint64_t ms) {
    time_skipped_ms += MIN(ms, OVER_A_YEAR_MS);
    daemon_tick(&harness->daemon);
    run_until_idle(harness);
}

/* Replaces the id by that of the newest snapshot. Ids are new in each run, so no input could know
 * one. */
static void name_snapshot(const struct harness *harness, ProtobufCBinaryData id) {
    const struct snapshot_cache *cache = TAILQ_FIRST(&harness->daemon.caches.all);
    const struct snapshot *newest = cache ? snapshots_newest(&cache->policy) : NULL;
    if (newest && id.len == sizeof newest->step.id)
        memcpy(id.data, &newest->step.id, id.len);
}

/* Opens the harness's folder or one of its subfolders, whatever path the message names. */
static int open_folder(const struct harness *harness, const Pb__Folder *folder) {
    struct shown path = show_text(from_binary(folder->path));
    const char *slash = strrchr(path.text, '/');
    const char *name =
        slash && (step_of_name(slash + 1) >= 0 || strcmp(slash, "/out") == 0) ? slash + 1 : ".";
    name_snapshot(harness, folder->snapshot);
    mkdirat(harness->folder, name, 0700);
    return openat(harness->folder, name, O_RDONLY | O_DIRECTORY);
}

static void send_message(const struct harness *harness, int socket, struct span bytes) {
    Pb__ToDaemon *message = message_unpack(&pb__to_daemon__descriptor, bytes);
    if (!message)
        return;
    /* The kept inputs must still work after the protocol's number has changed. */
    if (message->body_case == PB__TO_DAEMON__BODY_HELLO)
        message->hello->protocol = PROTOCOL;
    const Pb__Folder *folders[3] = {NULL};
    const Pb__Export *export = NULL;
    if (message->body_case == PB__TO_DAEMON__BODY_CALL) {
        folders[0] = message->call->folder;
        export = call_export(message->call);
        if (message->call->root)
            name_snapshot(harness, message->call->root->snapshot);
    } else if (message->body_case == PB__TO_DAEMON__BODY_QUERY) {
        folders[0] = message->query->folder;
        export = query_export(message->query);
    } else if (message->body_case == PB__TO_DAEMON__BODY_ROOT) {
        folders[0] = message->root->folder;
    }
    folders[1] = export ? export->out : NULL;
    folders[2] = export ? export->copy_from : NULL;
    int descriptors[COUNT_OF(folders)];
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        if (folders[i] && (descriptors[count] = open_folder(harness, folders[i])) >= 0)
            count++;
    struct buffer frame = {0};
    struct error err;
    INSIST(frame_pack(message, &frame, &err) == 0);
    frame_send_with(socket, buffer_span(&frame), descriptors, count);
    while (count)
        close(descriptors[--count]);
    buffer_free(&frame);
    message_free(message);
}

static void push(struct harness *harness, struct span frame) {
    const struct job *job = TAILQ_FIRST(&harness->daemon.jobs.all);
    if (!job)
        return;
    Dcpd__Packet packet = DCPD__PACKET__INIT;
    packet.protocol = PROTOCOL;
    packet.job = to_binary(span_of(job->member.job.name));
    packet.attempt = to_binary(buffer_span(&job->member.job.attempt));
    packet.world_size = job->member.job.world_size;
    packet.member = 1;
    packet.offset = harness->reported;
    packet.bytes = to_binary(frame);
    harness->reported += frame.size;
    struct buffer request = {0};
    message_pack(&packet, &request);
    mock_incoming_call(peer_methods[PEER_PUSH], buffer_span(&request));
    buffer_free(&request);
}

struct snapshot_call {
    struct work work;
    struct served_request served;
};

static void run_request(struct work *work) {
    struct served_request *served = &CONTAINER_OF(work, struct snapshot_call, work)->served;
    snapshot_request_serve(served);
    INSIST(!served->buffer || served->request->read->offset + served->request->read->size <=
                                  served->buffer->staging->size);
    served_request_free(served);
}

static void end_request(struct work *work) {
    struct snapshot_call *call = CONTAINER_OF(work, struct snapshot_call, work);
    call->served.cache->users--;
    message_free((void *)call->served.request);
    free(call);
}

static void request_snapshot(struct harness *harness, struct span bytes) {
    struct snapshot_cache *cache = TAILQ_FIRST(&harness->daemon.caches.all);
    Pb__SnapshotRequest *message =
        cache ? message_unpack(&pb__snapshot_request__descriptor, bytes) : NULL;
    if (!message)
        return;
    struct snapshot_call *call = malloc(sizeof *call);
    INSIST(call);
    *call = (struct snapshot_call){{.run = run_request, .done = end_request},
                                   {cache, message, NULL, NULL}};
    cache->users++;
    work_submit(harness->daemon.node.workers, &call->work);
}

static void take_step(struct harness *harness, struct field step) {
    struct buffer frame = {0};
    buffer_add(&frame, &(uint32_t){(uint32_t)step.bytes.size}, sizeof(uint32_t));
    buffer_add(&frame, step.bytes.data, step.bytes.size);
    if (step.number == STEP_MESSAGE || step.number == STEP_OTHER_MESSAGE)
        send_message(harness, harness->sockets[step.number - STEP_MESSAGE], step.bytes);
    else if (step.number == STEP_REPORT)
        push(harness, buffer_span(&frame));
    else if (step.number == STEP_ORDER)
        mock_coordinator_reply(buffer_span(&frame));
    else if (step.number == STEP_SNAPSHOT_REQUEST)
        request_snapshot(harness, step.bytes);
    else if (step.number == STEP_PACKET)
        mock_incoming_call(peer_methods[step.bytes.size % PEER_METHODS], step.bytes);
    else if (step.number == STEP_BYTES)
        frame_send_packed(harness->sockets[0], step.bytes, -1);
    else
        pass_time(harness, step.value);
    buffer_free(&frame);
    run_until_idle(harness);
}

static void begin(struct harness *harness) {
    /* An input may claim a tensor of any size. */
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){32 * MIB, 32 * MIB});
    time_skipped_ms = 0;
    *harness = (struct harness){.path = "folder-XXXXXX"};
    INSIST(mkdtemp(harness->path) && (harness->folder = open(harness->path, O_RDONLY)) >= 0);
    struct daemon *daemon = &harness->daemon;
    struct error err;
    daemon->node.options = (struct options){
        .memory = 16 * MIB, .io_threads = 2, .linger_ms = 60000, .peer_listen = {"127.0.0.1", "1"}};
    INSIST(daemon_init(daemon, &err) == 0 && peers_start(&daemon->peers, &err) == 0);
    for (size_t i = 0; i < COUNT_OF(harness->sockets); i++) {
        int pair[2];
        INSIST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
        harness->sockets[i] = pair[0];
        client_open(&daemon->clients, pair[1]);
    }
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status;
    (void)type;
    (void)walk;
    return remove(path);
}

static void end(struct harness *harness) {
    struct daemon *daemon = &harness->daemon;
    for (size_t i = 0; i < COUNT_OF(harness->sockets); i++)
        shutdown(harness->sockets[i], SHUT_RDWR);
    run_until_idle(harness);
    daemon_stop(daemon);
    uint64_t until = now_us() + STOP_US;
    for (unsigned ticks = 0; daemon_in_flight(daemon) || !daemon_wind_down(daemon); ticks++) {
        INSIST(now_us() < until && ticks < 1000);
        pass_time(harness, ticks < 2 ? HEARTBEAT_MS : OVER_A_YEAR_MS);
    }
    uv_run(&daemon->node.loop, UV_RUN_DEFAULT);
    INSIST(!daemon->staging_pool.held);
    node_free(&daemon->node);
    for (size_t i = 0; i < COUNT_OF(harness->sockets); i++)
        close(harness->sockets[i]);
    close(harness->folder);
    INSIST(nftw(harness->path, remove_entry, 4, FTW_DEPTH | FTW_PHYS) == 0);
}

static unsigned count_descriptors(void) {
    unsigned count = 0;
    for (int descriptor = 0; descriptor < 64; descriptor++)
        count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

void fuzz_daemon(struct span input) {
    static struct harness harness;
    /* libuv keeps some descriptors from its first loop on. */
    if (!*harness.path) {
        begin(&harness);
        end(&harness);
    }
    unsigned descriptors = count_descriptors(), steps = 0;
    begin(&harness);
    for (struct field step; steps++ < STEPS_MAX && field_next(&input, &step);)
        take_step(&harness, step);
    end(&harness);
    INSIST(count_descriptors() == descriptors);
}
