#include "daemon/server/query.h"

#include "common/base/closer.h"
#include "common/base/machine.h"
#include "common/format/root_names.h"
#include "common/plan/match.h"
#include "common/repo/cleanup.h"
#include "common/repo/root.h"
#include "common/tensor/layout_wire.h"
#include "daemon/snapshot/memory_store.h"

struct query {
    struct queries *queries;
    struct node *node;
    struct trainer *trainer; /* NULL once it has been answered or has gone */
    Pb__ToDaemon *message;
    struct folder_access access;
    uint64_t since_ms;
    uint64_t timeout_ms;
    struct export *export;
    uint64_t exported; /* bytes, at the last tick */
    bool working;

    struct work work;
    int result;
    struct error error;
    struct checkpoint_id id;
    uint32_t world_size;
    bool shapes_inferred;
    struct layout found;
    struct blobs values; /* of the values among the leaves found */
    struct buffer names; /* of a listing */
    TAILQ_ENTRY(query) link;
};

static int describe(struct query *query, const struct checkpoint_index *checkpoint_index,
                    struct error *err) {
    const Pb__Describe *message = query->message->query->describe;
    struct blobs keys;
    if (!blobs_view(message->keys, &keys))
        return error_set(err, -EBADMSG, "a list of keys is malformed");
    query->id = checkpoint_index->id;
    query->world_size = checkpoint_index->world_size;
    query->shapes_inferred = checkpoint_index->shapes_inferred;
    vec_u32 leaves = {0};
    int r = match_offer(checkpoint_index, message->keys ? &keys : NULL, message->dtype,
                        &query->found, &leaves, err);
    for (uint32_t i = 0; r == 0 && i < leaves.count; i++)
        if (layout_is_value(&query->found, i) &&
            !blobs_add(&query->values, checkpoint_index_value(checkpoint_index, leaves.at[i])))
            r = error_memory(err);
    vec_free(&leaves);
    return r;
}

static int list(struct query *query, struct error *err) {
    const Pb__List *message = query->message->query->list;
    struct store *store = query->access.store;
    struct blobs names = {0};
    vec_u64 steps = {0};
    const char *pin = message->kind == PB__LIST__KIND__PINNED_STEP ? message->pin : NULL;
    int r = message->kind == PB__LIST__KIND__NAMES ? list_folder(store, &names, err)
                                                   : root_list_committed(store, pin, &steps, err);
    for (size_t i = 0; i < blobs_count(&names); i++)
        buffer_add(&query->names, listed_name(&names, i), blobs_get(&names, i).size);
    for (size_t i = 0; i < steps.count; i++) {
        struct step_name name = step_name((int64_t)steps.at[i]);
        buffer_add(&query->names, name.text, strlen(name.text) + 1);
    }
    blobs_free(&names);
    vec_free(&steps);
    return r == 0 && query->names.failed ? error_memory(err) : r;
}

static void run_query(struct work *work) {
    struct query *query = CONTAINER_OF(work, struct query, work);
    struct error *err = &query->error;
    struct checkpoint_index *checkpoint_index;
    if (query->message->query->kind_case == PB__QUERY__KIND_LIST) {
        query->result = list(query, err);
        return;
    }
    query->result = folder_access_checkpoint_index(&query->access, &checkpoint_index, err);
    if (query->result < 0)
        return;
    query->result = query->export
                        ? export_run(query->export, query->access.store, checkpoint_index, err)
                        : describe(query, checkpoint_index, err);
    checkpoint_index_unref(checkpoint_index);
}

static void query_free(struct query *query) {
    TAILQ_REMOVE(query->queries, query, link);
    folder_access_close(&query->access);
    export_free(query->export);
    message_free(query->message);
    layout_free(&query->found);
    blobs_free(&query->values);
    buffer_free(&query->names);
    free(query);
}

static void give_up(struct query *query, const struct error *err) {
    Pb__Outcome outcome = PB__OUTCOME__INIT;
    if (query->trainer && err)
        trainer_answer(query->trainer, query->message->request, outcome, err);
    query->trainer = NULL;
    if (query->export)
        query->export->cancelled = true;
    if (query->working)
        folder_access_leave(&query->access);
    else
        query_free(query);
}

static void query_ran(struct work *work) {
    struct query *query = CONTAINER_OF(work, struct query, work);
    query->working = false;
    struct layout_message found;
    if (!layout_to_message(&query->found, &found))
        query->result = error_memory(&query->error);
    if (query->trainer && query->result == 0) {
        Pb__Blobs values = blobs_to_message(&query->values);
        Pb__Description description = PB__DESCRIPTION__INIT;
        description.tree = &found.tree;
        description.values = &values;
        description.world_size = query->world_size;
        description.shapes_inferred = query->shapes_inferred;
        description.checkpoint_id = to_binary(checkpoint_id_span(&query->id));
        Pb__Listing listing = PB__LISTING__INIT;
        listing.names = to_binary(buffer_span(&query->names));
        Pb__Outcome outcome = query->message->query->kind_case == PB__QUERY__KIND_DESCRIBE
                                  ? OUTCOME(DESCRIPTION, description, &description)
                                  : OUTCOME(LISTING, listing, &listing);
        trainer_answer(query->trainer, query->message->request, outcome, NULL);
        query->trainer = NULL;
    }
    layout_message_free(&found);
    give_up(query, &query->error);
}

static void granted(struct folder_access *access) {
    struct query *query = CONTAINER_OF(access, struct query, access);
    query->since_ms = now_ms();
    query->working = true;
    query->work = (struct work){.run = run_query, .done = query_ran};
    work_submit(query->node->workers, &query->work);
}

int query_take_export(struct trainer *trainer, const Pb__Export *options, struct export **out,
                      struct error *err) {
    int to = options->out ? channel_take_descriptor(trainer->process.channel) : -1;
    int from = options->copy_from ? channel_take_descriptor(trainer->process.channel) : -1;
    return export_new(options, to, from, out, err);
}

void query_start(struct queries *queries, struct trainer *trainer, Pb__ToDaemon *message) {
    int descriptor = channel_take_descriptor(trainer->process.channel);
    struct error err;
    trainer->open_requests++;
    struct export *export = NULL;
    int r = !message->query->kind_case ? error_set(&err, -EBADMSG, "a query asks for nothing")
            : query_export(message->query)
                ? query_take_export(trainer, query_export(message->query), &export, &err)
                : 0;
    struct query *query = r < 0 ? NULL : calloc(1, sizeof *query);
    if (!query) {
        Pb__Outcome outcome = PB__OUTCOME__INIT;
        if (r == 0)
            (void)error_memory(&err);
        export_free(export);
        trainer_answer(trainer, message->request, outcome, &err);
        message_free(message);
        close_in_background(descriptor);
        return;
    }
    query->queries = queries;
    query->node = trainer->job->node;
    query->trainer = trainer;
    query->message = message;
    query->export = export;
    query->timeout_ms = trainer->job->member.job.timeout_ms;
    query->since_ms = now_ms();
    TAILQ_INSERT_TAIL(queries, query, link);
    if (folder_access_open(&query->access, trainer->job->jobs->folders, message->query->folder,
                           descriptor, &err) < 0 ||
        (!export && memory_store_substitute(job_cache(trainer->job), &query->access, &err) < 0)) {
        give_up(query, &err);
        return;
    }
    query->access.precedes_load = message->query->kind_case == PB__QUERY__KIND_DESCRIBE;
    folder_access_queue(&query->access, false, granted);
    if (query->access.held)
        granted(&query->access);
}

void queries_cancel(struct queries *queries, const struct trainer *trainer, uint64_t request) {
    struct error err;
    error_format(&err, -ECANCELED, 0, "the call was interrupted");
    struct query *query, *next;
    TAILQ_FOREACH_SAFE(query, queries, link, next)
        if (query->trainer == trainer && query->message->request == request)
            give_up(query, &err);
}

void queries_drop(struct queries *queries, const struct trainer *trainer) {
    struct query *query, *next;
    TAILQ_FOREACH_SAFE(query, queries, link, next)
        if (query->trainer == trainer)
            give_up(query, NULL);
}

static void note_progress(struct query *query) {
    Pb__RequestProgress written = PB__REQUEST_PROGRESS__INIT;
    written.done = query->export->done;
    written.total = query->export->total;
    if (written.done == query->exported)
        return;
    query->exported = written.done;
    query->since_ms = query->node->progress_ms = now_ms();
    folder_access_note_progress(&query->access, query->since_ms);
    channel_send(query->trainer->process.channel,
                 FROM_DAEMON(query->message->request, REQUEST_PROGRESS, request_progress, &written),
                 -1);
}

void queries_tick(struct queries *queries) {
    struct query *query, *next;
    TAILQ_FOREACH_SAFE(query, queries, link, next) {
        if (query->trainer && query->export)
            note_progress(query);
        if (!query->trainer)
            continue;
        uint64_t since = query->since_ms;
        if (!query->working)
            since = MAX(since, MAX(query->trainer->job->progress_ms,
                                   folder_access_progress_ms(&query->access)));
        if (now_ms() < since + query->timeout_ms)
            continue;
        struct error err;
        error_format(&err, -ETIMEDOUT, 0,
                     "%s %s made no progress for %s; check the storage, or raise DCPD_TIMEOUT",
                     query->export ? "the export of" : "reading the manifest of",
                     query->access.store->path, show_duration(query->timeout_ms).text);
        give_up(query, &err);
    }
}
