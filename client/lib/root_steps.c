/* dcp_root_steps(): the committed steps of a root. */
#include "client/lib/call.h"
#include "common/repo/root.h"
#include "common/store/url.h"

static int list_through_daemon(const char *url, const char *pin, vec_u64 *steps,
                               struct error *err) {
    dcp_client *client = NULL;
    dcp_request *request = NULL;
    Pb__List list = PB__LIST__INIT;
    list.kind = pin ? PB__LIST__KIND__PINNED_STEP : PB__LIST__KIND__STEPS;
    list.pin = (char *)(pin ? pin : "");
    struct call_arguments arguments = {REQUEST_QUERY, .folder = url, .list = &list};
    int r = dcp_connect(NULL, &client);
    if (r == 0 && (r = call_start(client, &arguments, &request)) == 0)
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
        r = list_through_daemon(path, pin, &found, err);
    else if ((r = folder_open_store(path, &root, NULL, err)) == 0)
        r = root_list_committed(root, pin, &found, err);
    for (size_t i = 0; r == 0 && i < MIN(found.count, room); i++)
        steps[i] = (int64_t)found.at[i];
    int count = r == 0 ? (int)found.count : 0;
    vec_free(&found);
    store_unref(root);
    return r == 0 || r == -ENOENT ? count : r;
}
