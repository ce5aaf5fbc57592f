#include "client/lib/call.h"

#include <sys/socket.h>

#include "client/lib/state/wire.h"

/* The other ranks must learn that this rank has skipped a call, or they would pair their call with
 * its next one. When there is no memory for a message, ending the connection tells them. */
static void skip_without_message(dcp_client *client) {
    pthread_mutex_lock(&client->mutex);
    client->next_sequence++;
    shutdown(client->connection.socket, SHUT_RDWR);
    pthread_mutex_unlock(&client->mutex);
}

/* Sends a refusal in the place of a call. The call mutex is held. */
static int refuse(dcp_client *client, const struct error *reason, struct error *err) {
    dcp_request *request = malloc(sizeof *request);
    if (request)
        *request = (struct dcp_request){.client = client, .kind = REQUEST_REFUSE};
    int r = request ? call_message_send_refusal(request, reason, err) : error_memory(err);
    if (r != 0) {
        free(request);
        skip_without_message(client);
    }
    return r;
}

int dcp_refuse(dcp_client *client, const char *reason) {
    struct error cause, *err = last_error();
    error_format(&cause, -ECANCELED, 0, "%s", reason);
    int r = client_check(client, err);
    if (r < 0)
        return r;
    pthread_mutex_lock(&client->call_mutex);
    requests_wait_for_turn(client);
    /* All ranks must skip a damaged step, even if only this rank has described it and seen the
     * damage. */
    if (client->root.resume.active && client->root.resume.query_code)
        cause.code = client->root.resume.query_code;
    r = refuse(client, &cause, err);
    pthread_mutex_unlock(&client->call_mutex);
    return r;
}

static int check_arguments(const dcp_client *client, const struct call_arguments *arguments,
                           struct error *err) {
    if (arguments->refusal)
        return error_copy(err, arguments->refusal);
    if ((arguments->root || arguments->closes_root) && !client->root.open)
        return error_set(err, -EINVAL, "no root is open; call dcp_root_open() first");
    unsigned known = arguments->kind == REQUEST_LOAD
                         ? DCP_ALLOW_MISSING | DCP_ALLOW_RESIZE | DCP_AS_STORED
                     : arguments->kind == REQUEST_SAVE ? DCP_LAZY | DCP_CONFIRM
                     : arguments->closes_root          ? DCP_KEEP_SNAPSHOTS
                                                       : 0;
    if (arguments->flags & ~known)
        return error_set(err, -EINVAL, "libdcp " DCPD_VERSION " does not know the flags %#x",
                         arguments->flags);
    if (arguments->described && !arguments->described->described)
        return error_set(err, -EINVAL, "`described` must have been filled by dcp_describe()");
    if (arguments->state && arguments->kind != REQUEST_QUERY)
        return state_check_memory(arguments->state, arguments->kind == REQUEST_LOAD, err);
    if (arguments->state && arguments->state->layout.leaves.count)
        return error_set(err, -EINVAL, "dcp_describe() needs an empty state");
    return 0;
}

/* Opens the folder that the caller has named, and those of an export, and sends the request. */
static int open_and_send(dcp_request *request, const struct call_arguments *arguments,
                         struct error *err) {
    bool remote = request->client->connection.over_tcp, save = arguments->kind == REQUEST_SAVE;
    struct open_folder folder;
    int r = (remote ? folder_name : folder_open)(&folder, arguments->folder, save, err);
    /* The export that follows a save takes rank 0's options only. */
    if (r == 0 && arguments->export && (!save || request->client->rank == 0)) {
        struct export_message export;
        if ((r = export_message_init(&export, arguments->export, remote, err)) == 0)
            r = call_message_send(request, arguments, &folder, &export, err);
        export_message_free(&export);
    } else if (r == 0) {
        r = call_message_send(request, arguments, &folder, NULL, err);
    }
    folder_close(&folder);
    return r;
}

static int prepare_and_send(dcp_request *request, const struct call_arguments *arguments,
                            struct error *err) {
    int r = arguments->state ? state_acquire(arguments->state, err) : 0;
    if (r < 0)
        return r;
    bool save = arguments->kind == REQUEST_SAVE;
    request->state = arguments->state;
    request->caller_confirms = save && arguments->flags & DCP_CONFIRM;
    request->lazy = save && arguments->flags & (DCP_LAZY | DCP_CONFIRM);
    if ((r = check_arguments(request->client, arguments, err)) < 0)
        return r;

    /* A request goes with the root's own folder if it reads the snapshot that a resume has on
     * offer, or if it names no other folder. */
    const struct open_root *root = &request->client->root;
    struct span snapshot = save || arguments->export
                               ? (struct span){0}
                               : resume_snapshot(&root->resume, arguments->folder);
    bool uses_root_folder =
        snapshot.size || arguments->closes_root || (arguments->root && !arguments->folder);
    if (!uses_root_folder)
        return open_and_send(request, arguments, err);
    struct open_folder folder = root->folder;
    folder.message.snapshot = to_binary(snapshot);
    request->skippable = save; /* a snapshot or a dry run */
    return call_message_send(request, arguments, &folder, NULL, err);
}

int call_start(dcp_client *client, const struct call_arguments *arguments, dcp_request **out) {
    struct error *err = last_error(), ignored;
    int r = client_check(client, err);
    if (r < 0)
        return r;
    dcp_request *request = malloc(sizeof *request);
    if (request)
        *request = (struct dcp_request){
            .client = client, .kind = arguments->kind, .step = -1, .owned = true};
    pthread_mutex_lock(&client->call_mutex);
    requests_wait_for_turn(client);
    r = request ? prepare_and_send(request, arguments, err) : error_memory(err);
    if (r < 0) {
        if (request)
            request_release(request);
        free(request);
        if (arguments->kind != REQUEST_QUERY)
            refuse(client, err, &ignored);
        else
            client->root.resume.query_code = r;
    } else {
        atomic_fetch_add(&client->references, 1);
        *out = request;
    }
    pthread_mutex_unlock(&client->call_mutex);
    return r;
}
