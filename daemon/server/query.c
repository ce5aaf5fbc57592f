#include "daemon/server/query.h"

#include <unistd.h>

#include "common/base/machine.h"
#include "common/state/layout_wire.h"

struct query {
    struct daemon *daemon;
    struct trainer *trainer; /* NULL once it has been answered or has gone */
    Pb__ToDaemon *message;
    struct turn turn;
    uint64_t since_ms;
    bool working;

    struct work work;
    int result;
    struct error error;
    struct checkpoint_id id;
    struct layout found;
    struct blobs values; /* of the values among the leaves found */
    TAILQ_ENTRY(query) link;
};

static int compare_leaves(const void *left, const void *right) {
    return COMPARE(*(const uint32_t *)left, *(const uint32_t *)right);
}

/* In the order in which they were saved. A leaf may be there twice. */
static bool choose(const struct catalogue *catalogue, const Pb__Blobs *message, vec_u32 *leaves) {
    struct blobs keys;
    bool ok = blobs_view(message, &keys);
    for (uint32_t leaf = 0; ok && !message && leaf < catalogue->layout.leaves.count; leaf++)
        ok = vec_push(leaves, leaf);
    for (size_t i = 0; ok && i < blobs_count(&keys); i++)
        ok = catalogue_select(catalogue, blobs_get(&keys, i), leaves);
    if (message && leaves->count)
        qsort(leaves->at, leaves->count, sizeof *leaves->at, compare_leaves);
    return ok;
}

static void look(struct work *work) {
    struct query *query = CONTAINER_OF(work, struct query, work);
    struct error *err = &query->error;
    struct catalogue *catalogue;
    query->result = turn_catalogue(&query->turn, &catalogue, err);
    if (query->result < 0)
        return;
    query->id = catalogue->id;
    vec_u32 leaves = {0};
    int r = choose(catalogue, query->message->describe->keys, &leaves) ? 0 : error_memory(err);
    for (size_t i = 0; r >= 0 && i < leaves.count; i++) {
        uint32_t leaf;
        r = layout_copy_leaf(&query->found, &catalogue->layout, leaves.at[i], &leaf, err);
        if (r > 0 && layout_is_value(&query->found, leaf) &&
            !blobs_add(&query->values, catalogue_value(catalogue, leaves.at[i])))
            r = error_memory(err);
    }
    query->result = MIN(r, 0);
    vec_free(&leaves);
    catalogue_unref(catalogue);
}

static void query_free(struct query *query) {
    TAILQ_REMOVE(&query->daemon->queries, query, link);
    turn_close(&query->turn);
    message_free(query->message);
    layout_free(&query->found);
    blobs_free(&query->values);
    free(query);
}

static void give_up(struct query *query, const struct error *err) {
    Pb__Outcome outcome = PB__OUTCOME__INIT;
    if (query->trainer && err)
        trainer_answer(query->trainer, query->message->request, &outcome, err);
    query->trainer = NULL;
    if (query->working)
        turn_leave(&query->turn);
    else
        query_free(query);
}

static void looked(struct work *work) {
    struct query *query = CONTAINER_OF(work, struct query, work);
    query->working = false;
    struct layout_message found;
    if (!layout_to_message(&query->found, &found))
        query->result = error_memory(&query->error);
    if (query->trainer && query->result == 0) {
        Pb__Blobs values = blobs_to_message(&query->values);
        Pb__Outcome outcome = PB__OUTCOME__INIT;
        outcome.tree = &found.tree;
        outcome.values = &values;
        outcome.checkpoint_id = to_binary(checkpoint_id_span(&query->id));
        trainer_answer(query->trainer, query->message->request, &outcome, NULL);
        query->trainer = NULL;
    }
    layout_message_free(&found);
    give_up(query, &query->error);
}

static void granted(struct turn *turn) {
    struct query *query = CONTAINER_OF(turn, struct query, turn);
    query->since_ms = now_ms();
    query->working = true;
    query->work = (struct work){.run = look, .done = looked};
    work_submit(query->daemon->workers, &query->work);
}

void query_start(struct daemon *daemon, struct trainer *trainer, Pb__ToDaemon *message) {
    int descriptor = channel_take_descriptor(trainer->copier.channel);
    struct error err;
    trainer->waiting++;
    struct query *query = calloc(1, sizeof *query);
    if (!query) {
        Pb__Outcome outcome = PB__OUTCOME__INIT;
        (void)error_memory(&err);
        trainer_answer(trainer, message->request, &outcome, &err);
        message_free(message);
        if (descriptor >= 0)
            close(descriptor);
        return;
    }
    query->daemon = daemon;
    query->trainer = trainer;
    query->message = message;
    query->since_ms = now_ms();
    TAILQ_INSERT_TAIL(&daemon->queries, query, link);
    if (turn_open(&query->turn, &daemon->folders, message->describe->folder, descriptor, &err) <
        0) {
        give_up(query, &err);
        return;
    }
    turn_queue(&query->turn, false, granted);
    if (query->turn.held)
        granted(&query->turn);
}

void queries_drop(struct daemon *daemon, const struct trainer *trainer) {
    struct query *query, *next;
    TAILQ_FOREACH_SAFE(query, &daemon->queries, link, next)
        if (query->trainer == trainer)
            give_up(query, NULL);
}

void queries_tick(struct daemon *daemon) {
    struct query *query, *next;
    TAILQ_FOREACH_SAFE(query, &daemon->queries, link, next) {
        uint64_t since =
            query->working ? query->since_ms : MAX(query->since_ms, daemon->progress_ms);
        if (!query->trainer || now_ms() < since + query->trainer->job->timeout_ms)
            continue;
        struct error err;
        error_format(&err, -ETIMEDOUT, 0,
                     "reading the manifest of %s made no progress for %s; check the storage, or "
                     "raise DCPD_TIMEOUT",
                     query->turn.folder.path, show_duration(query->trainer->job->timeout_ms).text);
        give_up(query, &err);
    }
}
