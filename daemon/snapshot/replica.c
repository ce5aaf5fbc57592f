#include "daemon/snapshot/replica.h"

#include <unistd.h>

#include "common/base/machine.h"
#include "common/copy/mapping.h"
#include "daemon/member/post.h"
#include "daemon/snapshot/caller.h"
#include "daemon/snapshot/shelf.h"

/* Small enough to be checked while it is in the cache. */
#define BITE BLOCK_SIZE_DEFAULT
#define POPULATE_AHEAD (4 * MIB)

/* One piece, on a connection of its own. */
struct fetch {
    struct work work;
    struct copy *copy;
    uint32_t from;
    Pb__Piece *record;
    struct piece *earlier; /* the same rank's of an earlier step, for its frozen files; or NULL */
    struct staging_buffer *staging;
    struct error error;
};

struct copy {
    struct vault *vault;
    struct step_id step;
    Pb__Roster *roster;
    uint32_t count;
    uint64_t rate, silence_ms, started_ms;
    atomic_bool cancelled;
    _Atomic uint64_t received;

    struct work work;
    VEC(Pb__Answer *) answers;
    VEC(struct fetch) fetches;
    struct staging_request memory;
    size_t running;
    struct error error;
    TAILQ_ENTRY(copy) link;
};

static struct caller caller_for(struct copy *copy, uint32_t member) {
    return caller_make(copy->vault, copy->roster, member, copy->silence_ms, &copy->cancelled);
}

static uint32_t source_of(const struct copy *copy, size_t index) {
    return (uint32_t)((copy->roster->own + copy->roster->n_ports - 1 - index) %
                      copy->roster->n_ports);
}

static void tell_coordinator(const struct vault *vault, struct step_id step,
                             const struct error *err) {
    Pb__Report report = PB__REPORT__INIT;
    Pb__Step message = step_to_message(&step);
    Pb__Failure failure = error_to_message(err);
    report.kind = PB__REPORT__KIND__COPIED;
    report.copied = &message;
    report.failure = err->code ? &failure : NULL;
    post_report(vault->job, &report);
}

static void shelve(struct copy *copy, struct snapshot *snapshot) {
    for (size_t i = 0; i < copy->answers.count; i++) {
        const Pb__Label *label = copy->answers.at[i]->inventory->holdings[0]->label;
        struct label theirs = label_from_message(label);
        if (label && !snapshot_has_manifest(snapshot)) {
            snapshot->label.root = theirs.root;
            if (theirs.base.step > snapshot->label.base.step)
                snapshot->label.base = theirs.base;
        }
    }
    for (size_t i = 0; i < copy->fetches.count; i++) {
        struct fetch *fetch = &copy->fetches.at[i];
        fetch->record->replica = true;
        if (!shelf_put(snapshot, piece_new(fetch->record, fetch->staging)))
            (void)error_memory(&copy->error);
        fetch->staging = NULL;
    }
    shelf_settle(copy->vault, snapshot);
    copy->vault->bytes_replicated += copy->received;
    copy->vault->daemon->tally.bytes_replicated += copy->received;
    copy->vault->replication_ms += now_ms() - copy->started_ms;
}

static void finish(struct copy *copy) {
    struct vault *vault = copy->vault;
    struct snapshot *snapshot = copy->cancelled ? NULL : shelf_find(vault, copy->step.id);
    if (snapshot && !copy->error.code)
        shelve(copy, snapshot);
    if (!copy->cancelled)
        tell_coordinator(vault, copy->step, &copy->error);
    TAILQ_REMOVE(&vault->copies, copy, link);
    for (size_t i = 0; i < copy->fetches.count; i++) {
        piece_unref(copy->fetches.at[i].earlier);
        if (copy->fetches.at[i].staging)
            staging_release(copy->fetches.at[i].staging, false);
    }
    for (size_t i = 0; i < copy->answers.count; i++)
        message_free(copy->answers.at[i]);
    vec_free(&copy->answers);
    vec_free(&copy->fetches);
    free(copy->memory.leases);
    message_free(copy->roster);
    free(copy);
    vault->busy--;
}

static void keep_to_rate(struct copy *copy, uint64_t more) {
    uint64_t received = atomic_fetch_add(&copy->received, more) + more;
    uint64_t due_ms = copy->rate ? copy->started_ms + received * 1000 / copy->rate : 0;
    for (uint64_t now; due_ms && !copy->cancelled && (now = now_ms()) < due_ms;)
        usleep(1000 * (useconds_t)MIN(due_ms - now, 100));
}

static void populate_ahead(const struct staging_buffer *staging, uint64_t at) {
    if (!staging->touched && at % POPULATE_AHEAD == 0)
        staging_populate(staging->data + at, MIN(POPULATE_AHEAD, staging->size - at));
}

static bool copy_from_earlier(const struct fetch *fetch, size_t file, uint64_t begin,
                              uint64_t size) {
    uint64_t source;
    bool sound =
        fetch->earlier && piece_find_twin(fetch->record, file, fetch->earlier->record, &source);
    for (uint64_t done = 0; sound && done < size; done += BITE) {
        populate_ahead(fetch->staging, begin + done);
        memcpy(fetch->staging->data + begin + done, fetch->earlier->staging->data + source + done,
               BITE);
        sound = !fetch->copy->cancelled &&
                piece_is_sound(fetch->record, fetch->staging->data, begin + done, BITE);
    }
    return sound;
}

static int receive_file(struct fetch *fetch, struct caller *caller, uint64_t begin, uint64_t size) {
    uint32_t rank = fetch->record->rank;
    int r = caller_begin_read(caller, fetch->copy->step, rank, begin, size, &fetch->error);
    for (uint64_t at = begin; r == 0 && at < begin + size; at += BITE) {
        populate_ahead(fetch->staging, at);
        r = caller_receive(caller, fetch->staging->data + at, BITE, &fetch->error);
        if (r == 0 && !piece_is_sound(fetch->record, fetch->staging->data, at, BITE))
            r = error_set(&fetch->error, -EBADMSG,
                          "the staging buffer of rank %u arrived with a wrong checksum", rank);
        keep_to_rate(fetch->copy, BITE);
    }
    return r;
}

static void fetch_piece(struct work *work) {
    struct fetch *fetch = CONTAINER_OF(work, struct fetch, work);
    struct caller caller = caller_for(fetch->copy, fetch->from);
    uint64_t begin = 0;
    int r = 0;
    for (size_t file = 0; r == 0 && file < fetch->record->n_sizes; file++) {
        uint64_t size = round_up(fetch->record->sizes[file], BLOCK_SIZE_DEFAULT);
        if (size && !copy_from_earlier(fetch, file, begin, size))
            r = receive_file(fetch, &caller, begin, size);
        begin += size;
    }
    caller_close(&caller);
}

/* Only one that has a file to offer, since the reference keeps its staging buffer. */
static struct piece *find_earlier(const struct vault *vault, const Pb__Piece *record) {
    const struct snapshot *snapshot;
    uint64_t offset;
    TAILQ_FOREACH_REVERSE(snapshot, &vault->shelf, shelf, link) {
        struct piece *piece = snapshot_piece(snapshot, record->rank);
        for (size_t file = 0; piece && file < record->n_sizes; file++)
            if (piece_find_twin(record, file, piece->record, &offset))
                return piece_ref(piece);
    }
    return NULL;
}

static void fetched(struct work *work) {
    struct fetch *fetch = CONTAINER_OF(work, struct fetch, work);
    struct copy *copy = fetch->copy;
    if (!copy->error.code)
        copy->error = fetch->error;
    if (--copy->running == 0)
        finish(copy);
}

static void granted(struct staging_request *request, const struct error *err) {
    struct copy *copy = CONTAINER_OF(request, struct copy, memory);
    if (err)
        copy->error = *err;
    for (size_t i = 0; !err && i < copy->fetches.count; i++) {
        struct fetch *fetch = &copy->fetches.at[i];
        if (request->leases[i].staging) {
            fetch->staging = request->leases[i].staging;
            fetch->staging->kept = true;
        }
        fetch->earlier = find_earlier(copy->vault, fetch->record);
        fetch->work = (struct work){.run = fetch_piece, .done = fetched};
        copy->running++;
        work_submit(copy->vault->daemon->workers, &fetch->work);
    }
    if (!copy->running)
        finish(copy);
}

static int list_fetches(struct copy *copy, const struct snapshot *snapshot) {
    for (size_t i = 0; i < copy->answers.count; i++) {
        const Pb__Inventory *inventory = copy->answers.at[i]->inventory;
        bool sound = inventory->n_holdings == 1;
        for (size_t p = 0; sound && p < inventory->holdings[0]->n_pieces; p++) {
            Pb__Piece *record = inventory->holdings[0]->pieces[p];
            struct fetch fetch = {.copy = copy, .from = source_of(copy, i), .record = record};
            sound = piece_size_of(record) != UINT64_MAX && record->rank <= snapshot->world_size;
            if (!snapshot_piece(snapshot, record->rank) && !vec_push(&copy->fetches, fetch))
                return error_memory(&copy->error);
        }
        if (!sound)
            return error_set(&copy->error, -EPROTO,
                             "a node's list of its staging buffers is malformed");
    }
    return 0;
}

static int request_buffers(struct copy *copy, const struct snapshot *snapshot) {
    struct staging_pool *staging_pool = &copy->vault->daemon->staging_pool;
    struct lease *leases = new_array(copy->fetches.count, sizeof *leases);
    copy->memory = (struct staging_request){.owner = copy->vault->job,
                                            .leases = leases,
                                            .count = copy->fetches.count,
                                            .unit = BLOCK_SIZE_DEFAULT,
                                            .whole = true,
                                            .answer = granted};
    int r = leases ? 0 : error_memory(&copy->error);
    for (size_t i = 0; r == 0 && i < copy->fetches.count; i++) {
        struct fetch *fetch = &copy->fetches.at[i];
        uint64_t size = piece_size_of(fetch->record);
        if (fetch->record->rank == snapshot->world_size)
            r = staging_new_aside(staging_pool, size, &fetch->staging, &copy->error);
        else
            leases[i] = (struct lease){.rank = fetch->record->rank, .wanted = size};
    }
    if (r == 0)
        staging_pool_request(staging_pool, &copy->memory);
    return r;
}

static void describe(struct work *work) {
    struct copy *copy = CONTAINER_OF(work, struct copy, work);
    Pb__Ask ask = PB__ASK__INIT;
    ask.kind = PB__ASK__KIND__DESCRIBE;
    for (size_t i = 0; !copy->error.code && i < copy->count; i++) {
        struct caller caller = caller_for(copy, source_of(copy, i));
        if (caller_ask(&caller, ask, copy->step, &copy->answers.at[i], &copy->error) == 0)
            copy->answers.count++;
        caller_close(&caller);
    }
}

static void described(struct work *work) {
    struct copy *copy = CONTAINER_OF(work, struct copy, work);
    const struct snapshot *snapshot =
        copy->cancelled ? NULL : shelf_find(copy->vault, copy->step.id);
    if (!snapshot)
        error_format(&copy->error, -ENOENT, 0, "the step has been dropped");
    if (!snapshot || copy->error.code || list_fetches(copy, snapshot) < 0 ||
        request_buffers(copy, snapshot) < 0)
        finish(copy);
}

void replicas_fetch(struct vault *vault, struct step_id step, uint32_t count) {
    struct copy *copy = calloc(1, sizeof *copy);
    if (!copy || !vault->roster || !vec_reserve(&copy->answers, count) ||
        !(copy->roster = message_copy(vault->roster))) {
        if (copy)
            vec_free(&copy->answers);
        free(copy);
        tell_coordinator(vault, step, &(struct error){-ENOMEM, "out of memory"});
        return;
    }
    copy->vault = vault;
    copy->step = step;
    copy->count = MIN(count, (uint32_t)copy->roster->n_ports - 1);
    copy->rate = vault->root.options.replica_rate;
    copy->silence_ms = vault->tenant.silence_ms;
    copy->started_ms = now_ms();
    copy->work = (struct work){.run = describe, .done = described};
    vault->busy++;
    TAILQ_INSERT_TAIL(&vault->copies, copy, link);
    work_submit(vault->daemon->workers, &copy->work);
}

void replicas_cancel(struct vault *vault) {
    struct copy *copy, *next;
    TAILQ_FOREACH_SAFE(copy, &vault->copies, link, next) {
        copy->cancelled = true;
        if (copy->memory.waiting) {
            staging_pool_cancel(&vault->daemon->staging_pool, &copy->memory);
            finish(copy);
        }
    }
}
