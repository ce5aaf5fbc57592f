#include "daemon/snapshot/request.h"

#include <inttypes.h>

#include "daemon/core/member/snapshot_list.h"
#include "daemon/snapshot/buffers.h"
#include "daemon/snapshot/flush_writer.h"

/* What a reply points to. */
struct reply_parts {
    Pb__Inventory inventory;
    Pb__WriteProgress progress;
    Pb__Empty done;
    Pb__Failure failure;
};

static int describe(const struct snapshot *snapshot, const Pb__DescribeBuffers *wanted,
                    Pb__Inventory *inventory, struct error *err) {
    inventory->snapshots = new_array(1, sizeof *inventory->snapshots);
    struct selection selection = {.ranks = wanted->ranks, .count = wanted->n_ranks};
    if (!inventory->snapshots || !(*inventory->snapshots = snapshot_describe(snapshot, selection)))
        return error_memory(err);
    inventory->n_snapshots = 1;
    return 0;
}

static int find_bytes(const struct snapshot *snapshot, const Pb__ReadBuffer *read,
                      struct snapshot_buffer **out, struct error *err) {
    struct snapshot_buffer *buffer = snapshot_find_buffer(snapshot, read->rank);
    if (!buffer || !read->size || read->offset > buffer->size ||
        read->size > buffer->size - read->offset)
        return error_set(err, -ERANGE, "it has no such bytes of step %" PRId64,
                         snapshot->step.step);
    *out = snapshot_buffer_ref(buffer);
    return 0;
}

static int carry_out(struct served_request *served, struct reply_parts *parts, struct error *err) {
    struct cache_policy *policy = &served->cache->policy;
    const Pb__SnapshotRequest *request = served->request;
    struct step_id step = step_from_message(request->step);
    const struct snapshot *snapshot = snapshots_find(policy, step.id);
    switch (request->kind_case) {
    case PB__SNAPSHOT_REQUEST__KIND_LIST:
        return snapshots_list(policy, &parts->inventory) ? 0 : error_memory(err);
    case PB__SNAPSHOT_REQUEST__KIND_MARK_DURABLE:
        snapshots_note_flushed(policy, step);
        return 0;
    case PB__SNAPSHOT_REQUEST__KIND_WRITE:
        return flush_writer_poll(served->cache, snapshot, request->write, &parts->progress, err);
    case PB__SNAPSHOT_REQUEST__KIND_DESCRIBE:
    case PB__SNAPSHOT_REQUEST__KIND_READ:
        if (!snapshot)
            return error_set(err, -ENOENT, "it no longer has step %" PRId64, step.step);
        return request->kind_case == PB__SNAPSHOT_REQUEST__KIND_READ
                   ? find_bytes(snapshot, request->read, &served->buffer, err)
                   : describe(snapshot, request->describe, &parts->inventory, err);
    default:
        return error_set(err, -EBADMSG, "the request asks for nothing");
    }
}

Pb__SnapshotReply__ResultCase snapshot_request_result(const Pb__SnapshotRequest *request) {
    switch (request->kind_case) {
    case PB__SNAPSHOT_REQUEST__KIND_LIST:
    case PB__SNAPSHOT_REQUEST__KIND_DESCRIBE:
        return PB__SNAPSHOT_REPLY__RESULT_INVENTORY;
    case PB__SNAPSHOT_REQUEST__KIND_WRITE:
        return PB__SNAPSHOT_REPLY__RESULT_PROGRESS;
    default:
        return PB__SNAPSHOT_REPLY__RESULT_DONE;
    }
}

static void serve_on_loop(void *context) {
    struct served_request *served = context;
    struct reply_parts parts = {PB__INVENTORY__INIT, PB__WRITE_PROGRESS__INIT, PB__EMPTY__INIT,
                                PB__FAILURE__INIT};
    struct error err;
    Pb__SnapshotReply reply = PB__SNAPSHOT_REPLY__INIT;
    reply.result_case = carry_out(served, &parts, &err) < 0
                            ? PB__SNAPSHOT_REPLY__RESULT_FAILURE
                            : snapshot_request_result(served->request);
    if (reply.result_case == PB__SNAPSHOT_REPLY__RESULT_FAILURE)
        reply.failure = optional_failure(&err, &parts.failure);
    else if (reply.result_case == PB__SNAPSHOT_REPLY__RESULT_INVENTORY)
        reply.inventory = &parts.inventory;
    else if (reply.result_case == PB__SNAPSHOT_REPLY__RESULT_PROGRESS)
        reply.progress = &parts.progress;
    else
        reply.done = &parts.done;
    served->reply = message_copy(&reply);
    inventory_clear(&parts.inventory);
}

void snapshot_request_serve(struct served_request *served) {
    work_on_loop(served->cache->node->workers, serve_on_loop, served);
}

static void unref_on_loop(void *buffer) {
    snapshot_buffer_unref(buffer);
}

void served_request_free(struct served_request *served) {
    if (served->buffer)
        work_on_loop(served->cache->node->workers, unref_on_loop, served->buffer);
    message_free(served->reply);
}
