/* The functions of dcp.h that open a root, save to it and close it. */
#include <inttypes.h>
#include <sys/stat.h>

#include "client/lib/call.h"
#include "common/repo/root.h"
#include "common/store/url.h"

void root_announce(dcp_client *client) {
    Pb__Root message = PB__ROOT__INIT;
    message.folder = &client->root.folder.message;
    message.options = &client->root.options;
    if (client->root.open)
        client_tell(client, TO_DAEMON(0, ROOT, root, &message), client->root.folder.descriptor);
}

void root_forget(struct client_root *root) {
    if (root->open)
        folder_close(&root->folder);
    resume_forget(&root->resume);
    root->open = false;
}

static int open_at(dcp_client *client, const char *path, Pb__RootOptions options, bool reading) {
    struct error *err = last_error(), ignored;
    struct open_folder folder;
    int r = (client->line.over_tcp ? folder_name : folder_open)(&folder, path, true, err);
    /* One that cannot be written can still be resumed from. */
    if (r == -EACCES || r == -EROFS) {
        folder_close(&folder);
        r = folder_open(&folder, path, false, &ignored) < 0 ? r : 0;
    }
    if (r < 0) {
        folder_close(&folder);
        return r;
    }
    pthread_mutex_lock(&client->mutex);
    client->root = (struct client_root){
        .open = true, .reading = reading, .folder = folder, .options = options};
    root_announce(client);
    pthread_mutex_unlock(&client->mutex);
    return 0;
}

int dcp_root_open(dcp_client *client, const char *root, const struct dcp_root_options *given) {
    struct dcp_root_options options = dcp_default_root_options();
    int r = client_check(client, last_error());
    if (r < 0)
        return r;
    if (given && given->size < offsetof(struct dcp_root_options, reader))
        return error_set(last_error(), -EINVAL,
                         "start the options from dcp_default_root_options()");
    if (given)
        memcpy(&options, given, MIN(given->size, sizeof options));
    if (options.reader && (options.snapshots || options.keep))
        return error_set(last_error(), -EINVAL,
                         "a reader takes no snapshots and removes no checkpoints; unset `reader`");
    if (client->root.open)
        return error_set(last_error(), -EBUSY,
                         "this job has a root open already; close that first");
    Pb__RootOptions message = PB__ROOT_OPTIONS__INIT;
    message.memory = options.snapshots != 0;
    message.replicas = MAX(options.replicas, DCP_REPLICAS_IF_ROOM);
    message.replica_rate = options.replica_rate;
    message.keep = options.keep;
    message.keep_every = options.keep_every;
    return open_at(client, root, message, options.reader);
}

static int check_save(const dcp_client *client, int64_t step, unsigned flags, const char *pin,
                      struct error *err) {
    if (flags & ~(DCP_TO_MEMORY | DCP_REHEARSE))
        return error_set(err, -EINVAL, "libdcp " DCPD_VERSION " does not know the flags %#x",
                         flags);
    if (step < 0)
        return error_set(err, -EINVAL, "the step is %" PRId64 ", but steps count from 0", step);
    if (flags && (pin || (flags == DCP_TO_MEMORY && !client->root.options.memory)))
        return error_set(err, -EINVAL,
                         "a snapshot takes no pin, and needs a root with `snapshots`");
    return pin ? pin_check(pin, err) : 0;
}

int dcp_root_save(dcp_client *client, dcp_state *state, int64_t step, unsigned flags,
                  const char *pin, dcp_request **out) {
    Pb__RootCall call = PB__ROOT_CALL__INIT;
    unsigned laziness = flags & DCP_REHEARSE ? 0 : flags & (DCP_LAZY | DCP_CONFIRM);
    call.prepare = flags & DCP_REHEARSE && flags & DCP_PREPARE;
    flags &= ~(DCP_LAZY | DCP_CONFIRM | DCP_PREPARE);
    call.action = flags & DCP_REHEARSE    ? PB__ROOT_CALL__ACTION__DRY_RUN
                  : flags & DCP_TO_MEMORY ? PB__ROOT_CALL__ACTION__SNAPSHOT
                                          : PB__ROOT_CALL__ACTION__SAVE;
    call.step = step;
    call.pin = (char *)(pin ? pin : "");
    struct buffer folder = {0};
    struct error refusal;
    int r = check_save(client, step, flags, pin, &refusal);
    /* A snapshot must not wait for storage, so only a save looks at the path. */
    if (r == 0 && !flags && (r = root_follow_path(client)) < 0)
        refusal = *last_error();
    /* A rehearsal changes nothing, so a reader stays one. */
    call.reading = flags & DCP_REHEARSE && client->root.reading;
    if (r == 0 && !call.reading && resume_start_writing(client) < 0)
        return last_error()->code;
    if (r == 0 && !flags && client->root.open)
        buffer_print(&folder, "%s/%s", buffer_text(&client->root.folder.path),
                     step_name(step).text);
    if (folder.failed)
        r = error_memory(&refusal);
    r = call_start(client,
                   &(struct order){REQUEST_SAVE, state, (const char *)folder.at, laziness,
                                   .root = &call, .refusal = r < 0 ? &refusal : NULL},
                   out);
    buffer_free(&folder);
    return r;
}

int dcp_root_close(dcp_client *client, unsigned flags, dcp_request **out) {
    int r = client_check(client, last_error());
    if (r < 0)
        return r;
    calls_await(client);
    return call_start(client, &(struct order){REQUEST_QUERY, .flags = flags, .closes_root = true},
                      out);
}

/* Any other failure than these proves nothing. */
static bool has_moved(const struct open_folder *folder) {
    struct stat status;
    if (stat(buffer_text(&folder->path), &status) < 0)
        return errno == ENOENT || errno == ENOTDIR || errno == ESTALE;
    return status.st_dev != folder->message.device || status.st_ino != folder->message.inode;
}

int root_follow_path(dcp_client *client) {
    const struct open_folder *folder = &client->root.folder;
    if (!client->root.open || client->line.over_tcp || url_is_s3(buffer_span(&folder->path)) ||
        !has_moved(folder))
        return 0;
    bool reading = client->root.reading;
    char *path = strdup(buffer_text(&folder->path));
    if (!path)
        return error_memory(last_error());
    Pb__RootOptions options = client->root.options;
    dcp_request *request = NULL;
    /* The flush may well fail, and its snapshots are of a run that has been deleted. */
    int started = dcp_root_close(client, 0, &request);
    call_finish(started, request);
    int r = open_at(client, path, options, reading);
    free(path);
    return r;
}

static int ask_daemon_for_steps(const char *url, const char *pin, vec_u64 *steps,
                                struct error *err) {
    dcp_client *client = NULL;
    dcp_request *request = NULL;
    Pb__List list = PB__LIST__INIT;
    list.kind = pin ? PB__LIST__KIND__PINNED_STEP : PB__LIST__KIND__STEPS;
    list.pin = (char *)(pin ? pin : "");
    struct order order = {REQUEST_QUERY, .folder = url, .list = &list};
    int r = dcp_connect(NULL, &client);
    if (r == 0 && (r = call_start(client, &order, &request)) == 0)
        r = dcp_wait(request, DCP_DONE, DCP_FOREVER);
    const char *names = "";
    size_t size = r == 0 ? dcp_request_names(request, &names) : 0;
    for (const char *name = names; r == 0 && name < names + size; name += strlen(name) + 1)
        r = vec_push(steps, (uint64_t)step_of_name(name)) ? 0 : error_memory(err);
    struct error cause = *err;
    dcp_request_free(request);
    dcp_disconnect(client);
    *err = cause;
    return r;
}

int dcp_root_steps(const char *path, const char *pin, int64_t *steps, size_t room) {
    struct error *err = last_error();
    struct store *root = NULL;
    vec_u64 found = {0};
    int r = 0;
    if (path && path_is_url(path))
        r = ask_daemon_for_steps(path, pin, &found, err);
    else if ((r = folder_open_store(path, &root, NULL, err)) == 0)
        r = root_list_committed(root, pin, &found, err);
    for (size_t i = 0; r == 0 && i < MIN(found.count, room); i++)
        steps[i] = (int64_t)found.at[i];
    int count = r == 0 ? (int)found.count : 0;
    vec_free(&found);
    store_unref(root);
    return r == 0 || r == -ENOENT ? count : r;
}
