/* Builds the message of a request from its caller's arguments, and sends it. The caller of these
 * functions holds the client's call mutex. */
#pragma once

#include "client/lib/export_message.h"
#include "client/lib/request.h"

/* The arguments of one of dcp.h's functions that start a request. Unused fields are zero. */
struct call_arguments {
    enum request_kind kind;
    dcp_state *state;
    const char *folder; /* NULL for the open root */
    unsigned flags;
    const dcp_state *described;
    const char *const *keys;
    size_t key_count;
    int dtype;
    Pb__List *list;
    const struct dcp_export *export;
    Pb__RootCall *root;
    bool closes_root;
    const struct error *refusal; /* if set, the request is not made, and fails with this error */
};

/* `export` is NULL unless an export's options go with the request. */
int call_message_send(dcp_request *request, const struct call_arguments *arguments,
                      struct open_folder *folder, struct export_message *export, struct error *err);

/* Sends a call that only says why this rank cannot take part, so that it fails on every rank. */
int call_message_send_refusal(dcp_request *request, const struct error *reason, struct error *err);
