/* The functions of dcp.h that save, load, describe, export and list a folder. */
#include "client/lib/call.h"

int dcp_save(dcp_client *client, dcp_state *state, const char *folder, unsigned flags,
             dcp_request **out) {
    return dcp_save_and_export(client, state, folder, flags, NULL, out);
}

int dcp_save_and_export(dcp_client *client, dcp_state *state, const char *folder, unsigned flags,
                        const struct dcp_export *options, dcp_request **out) {
    return call_start(
        client, &(struct call_arguments){REQUEST_SAVE, state, folder, flags, .export = options},
        out);
}

int dcp_load(dcp_client *client, dcp_state *state, const char *folder, unsigned flags,
             const dcp_state *described, dcp_request **out) {
    return call_start(
        client,
        &(struct call_arguments){REQUEST_LOAD, state, folder, flags, .described = described}, out);
}

int dcp_describe(dcp_client *client, dcp_state *state, const char *folder, const char *const *keys,
                 size_t key_count, int dtype, dcp_request **out) {
    struct call_arguments arguments = {REQUEST_QUERY,          state,         folder, .keys = keys,
                                       .key_count = key_count, .dtype = dtype};
    return call_start(client, &arguments, out);
}

int dcp_export(dcp_client *client, const char *folder, const struct dcp_export *options,
               dcp_request **out) {
    return call_start(
        client, &(struct call_arguments){REQUEST_QUERY, .folder = folder, .export = options}, out);
}

int dcp_list(dcp_client *client, const char *folder, dcp_request **out) {
    return call_start(client,
                      &(struct call_arguments){REQUEST_QUERY, .folder = folder,
                                               .list = &(Pb__List)PB__LIST__INIT},
                      out);
}
