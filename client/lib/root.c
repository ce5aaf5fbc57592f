#include "client/lib/root.h"

#include <inttypes.h>
#include <sys/stat.h>

#include "client/lib/call.h"
#include "common/store/url.h"

static int open_at(dcp_client *client, const char *path, Pb__RootOptions options, bool reading) {
    struct error *err = last_error(), ignored;
    struct open_folder folder;
    int r = (client->connection.over_tcp ? folder_name : folder_open)(&folder, path, true, err);
    /* A root that cannot be written can still be resumed from. */
    if (r == -EACCES || r == -EROFS) {
        folder_close(&folder);
        r = folder_open(&folder, path, false, &ignored) < 0 ? r : 0;
    }
    if (r < 0) {
        folder_close(&folder);
        return r;
    }
    pthread_mutex_lock(&client->mutex);
    client->root =
        (struct open_root){.open = true, .reading = reading, .folder = folder, .options = options};
    open_root_announce(&client->root, &client->sender);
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

int dcp_root_close(dcp_client *client, unsigned flags, dcp_request **out) {
    int r = client_check(client, last_error());
    if (r < 0)
        return r;
    requests_wait_for_all(client);
    return call_start(
        client, &(struct call_arguments){REQUEST_QUERY, .flags = flags, .closes_root = true}, out);
}

/* Whether the folder's path no longer leads to the open folder. Other errors than these three prove
 * nothing. */
static bool has_moved(const struct open_folder *folder) {
    struct stat status;
    if (stat(buffer_text(&folder->path), &status) < 0)
        return errno == ENOENT || errno == ENOTDIR || errno == ESTALE;
    return status.st_dev != folder->message.device || status.st_ino != folder->message.inode;
}

int root_follow_path(dcp_client *client) {
    const struct open_folder *folder = &client->root.folder;
    if (!client->root.open || client->connection.over_tcp ||
        url_is_s3(buffer_span(&folder->path)) || !has_moved(folder))
        return 0;
    bool reading = client->root.reading;
    char *path = strdup(buffer_text(&folder->path));
    if (!path)
        return error_memory(last_error());
    Pb__RootOptions options = client->root.options;
    dcp_request *request = NULL;
    /* A failed flush is ignored, because the snapshots belong to a run that has been deleted. */
    int started = dcp_root_close(client, 0, &request);
    request_wait_and_free(started, request);
    int r = open_at(client, path, options, reading);
    free(path);
    return r;
}
