/* Starting a request. */
#pragma once

#include "client/lib/client.h"

/* What a caller asks for. */
struct order {
    enum request_kind kind;
    dcp_state *state;
    const char *folder; /* NULL for the root */
    unsigned flags;
    const dcp_state *described;
    const char *const *keys;
    size_t key_count;
    int dtype;
    Pb__List *list;
    const struct dcp_export *export;
    Pb__RootCall *root;
    bool closes_root;
    const struct error *refusal; /* why it cannot be made, if that is known */
};

/* Sets the thread's last error. A call that fails here fails on the other ranks too. */
int call_start(dcp_client *client, const struct order *order, dcp_request **out);

/* Waits until no request is in flight. */
void calls_await(dcp_client *client);

/* Waits for a request that has been started with this result, and frees it. */
int call_finish(int started, dcp_request *request);
