#include "daemon/snapshot/memory_store.h"

#include <unistd.h>

#include "common/format/file_names.h"
#include "common/format/manifest.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/caller.h"
#include "daemon/snapshot/shelf.h"

struct memory_store {
    struct store store;
    struct vault *vault;
    struct step_id step;
    Pb__Offer *offer;
    Pb__Roster *roster;
    struct snapshot local;
    uint64_t silence_ms;
    atomic_bool cancelled;

    pthread_mutex_t mutex;
    VEC(struct caller) idle;
    struct work freeing;
    TAILQ_ENTRY(memory_store) link;
};

struct memory_object {
    struct object object;
    uint32_t rank;
    const struct piece *piece; /* NULL if it is on another node */
    uint64_t offset;           /* in its rank's piece */
};

static struct memory_store *memory_of(struct store *store) {
    return CONTAINER_OF(store, struct memory_store, store);
}

static void free_on_loop(struct work *work) {
    struct memory_store *memory = CONTAINER_OF(work, struct memory_store, freeing);
    for (size_t i = 0; i < memory->idle.count; i++)
        caller_close(&memory->idle.at[i]);
    vec_free(&memory->idle);
    snapshot_empty(&memory->local);
    message_free(memory->offer);
    message_free(memory->roster);
    memory->vault->busy--;
    free(memory->store.path);
    free(memory);
}

static void memory_free(struct store *store) {
    struct memory_store *memory = memory_of(store);
    memory->freeing = (struct work){.done = free_on_loop};
    work_submit(memory->vault->daemon->workers, &memory->freeing);
}

static struct caller take_caller(struct memory_store *memory, uint32_t rank) {
    struct caller caller = caller_make(memory->vault, memory->roster, memory->offer->holders[rank],
                                       memory->silence_ms, &memory->cancelled);
    pthread_mutex_lock(&memory->mutex);
    for (size_t i = 0; i < memory->idle.count; i++) {
        if (memory->idle.at[i].to == caller.to) {
            caller = memory->idle.at[i];
            memory->idle.at[i] = memory->idle.at[--memory->idle.count];
            break;
        }
    }
    pthread_mutex_unlock(&memory->mutex);
    return caller;
}

/* A store gives only a code, so the cause goes to the log. */
static int give_caller(struct memory_store *memory, struct caller *caller,
                       const struct error *err) {
    pthread_mutex_lock(&memory->mutex);
    if (!vec_push(&memory->idle, *caller))
        caller_close(caller);
    pthread_mutex_unlock(&memory->mutex);
    if (err->code)
        log_line(LOG_WARNING, "a snapshot cannot be fetched: %s", err->message);
    return err->code ? -EREMOTEIO : 0;
}

static bool find_rank(const struct memory_store *memory, const char *name, uint32_t *rank,
                      uint32_t *slot) {
    *rank = memory->local.world_size;
    *slot = 0;
    return strcmp(name, MANIFEST_NAME) == 0 ||
           (memory_name_read(name, rank, slot) && *rank < memory->local.world_size);
}

static int memory_open(struct store *store, const char *name, unsigned flags, struct object **out) {
    (void)flags;
    struct memory_store *memory = memory_of(store);
    struct memory_object file = {.object.store = store};
    uint32_t slot;
    if (!find_rank(memory, name, &file.rank, &slot))
        return -ENOENT;
    file.piece = snapshot_piece(&memory->local, file.rank);
    const Pb__Piece *record = file.piece ? file.piece->record : NULL;
    Pb__Answer *answer = NULL;
    int r = 0;
    if (!record) {
        struct caller caller = take_caller(memory, file.rank);
        struct error err = {0};
        caller_describe(&caller, memory->step, file.rank, &answer, &record, &err);
        r = give_caller(memory, &caller, &err);
    }
    if (r == 0 && !piece_find_file(record, slot, &file.offset, &file.object.status.size))
        r = -ENOENT;
    message_free(answer);
    struct memory_object *object = r < 0 ? NULL : malloc(sizeof *object);
    if (!object)
        return r < 0 ? r : -ENOMEM;
    *object = file;
    store_ref(store);
    *out = &object->object;
    return 0;
}

static int memory_read(struct object *object, void *data, size_t size, uint64_t offset) {
    const struct memory_object *file = CONTAINER_OF(object, struct memory_object, object);
    struct memory_store *memory = memory_of(object->store);
    if (offset > object->status.size || size > object->status.size - offset)
        return -ENODATA;
    if (!size)
        return 0;
    if (file->piece) {
        memcpy(data, file->piece->staging->data + file->offset + offset, size);
        return 0;
    }
    struct caller caller = take_caller(memory, file->rank);
    struct error err = {0};
    caller_read(&caller, memory->step, file->rank, file->offset + offset, data, size, &err);
    return give_caller(memory, &caller, &err);
}

static void memory_close(struct object *object) {
    store_unref(object->store);
    free(CONTAINER_OF(object, struct memory_object, object));
}

static void memory_pause(struct store *store, unsigned ms) {
    (void)store;
    usleep(1000 * ms);
}

static const struct store_ops memory_ops = {.open = memory_open,
                                            .read = memory_read,
                                            .close = memory_close,
                                            .pause = memory_pause,
                                            .free = memory_free};

struct piece *memory_store_locate(struct store *store, const char *name, uint64_t *offset) {
    uint32_t rank, slot;
    uint64_t size;
    struct piece *piece =
        store->ops == &memory_ops && find_rank(memory_of(store), name, &rank, &slot)
            ? snapshot_piece(&memory_of(store)->local, rank)
            : NULL;
    return piece && piece->staging && piece_find_file(piece->record, slot, offset, &size) ? piece
                                                                                          : NULL;
}

static struct memory_store *find(const struct vault *vault, struct checkpoint_id id) {
    struct memory_store *memory;
    TAILQ_FOREACH(memory, &vault->offered, link)
        if (checkpoint_id_equal(memory->step.id, id))
            break;
    return memory;
}

int memory_store_for_turn(const struct job *job, struct turn *turn, struct error *err) {
    if (!turn_is_for_snapshot(turn))
        return 0;
    struct memory_store *memory = job->vault ? find(job->vault, turn->snapshot) : NULL;
    if (!memory)
        return error_set(err, -ESTALE, "the snapshot is no longer on offer; resume again");
    store_unref(turn->store);
    turn->store = store_ref(&memory->store);
    return 0;
}

static bool add(struct vault *vault, const Pb__Offer *offer) {
    struct memory_store *memory = malloc(sizeof *memory);
    if (!memory)
        return false;
    struct buffer path = {0};
    buffer_print(&path, "the snapshot of %s/%s", vault->root.store->path,
                 step_name(step_from_message(offer->step).step).text);
    *memory = (struct memory_store){.store = {&memory_ops, 1, (char *)path.at},
                                    .vault = vault,
                                    .step = step_from_message(offer->step),
                                    .offer = message_copy(offer),
                                    .roster = message_copy(vault->roster),
                                    .local.world_size = (uint32_t)offer->n_holders - 1,
                                    .silence_ms = vault->tenant.silence_ms,
                                    .mutex = PTHREAD_MUTEX_INITIALIZER};
    vault->busy++;
    TAILQ_INSERT_TAIL(&vault->offered, memory, link);
    const struct snapshot *held = shelf_find(vault, memory->step.id);
    bool ok = !path.failed && memory->offer && memory->roster;
    for (size_t i = 0; ok && held && i < held->pieces.count; i++)
        ok = shelf_put(&memory->local, piece_ref(held->pieces.at[i]));
    return ok;
}

bool memory_stores_offer(struct vault *vault, Pb__Offer *const *offers, size_t count) {
    memory_stores_withdraw(vault);
    bool ok = vault->roster;
    for (size_t i = 0; ok && i < count; i++)
        ok = !offers[i]->n_holders || add(vault, offers[i]);
    if (!ok)
        memory_stores_withdraw(vault);
    return ok;
}

void memory_stores_withdraw(struct vault *vault) {
    for (struct memory_store *memory; (memory = TAILQ_FIRST(&vault->offered));) {
        TAILQ_REMOVE(&vault->offered, memory, link);
        memory->cancelled = true;
        store_unref(&memory->store);
    }
}

void memory_stores_adopt(struct vault *vault, struct step_id chosen) {
    const struct memory_store *memory = find(vault, chosen.id), *spare = memory;
    bool durable = memory && memory->offer->durable;
    while (spare && !durable && !spare->offer->doubled)
        spare = TAILQ_NEXT(spare, link);
    struct step_id fallback = spare ? spare->step : NO_STEP;
    memory_stores_withdraw(vault);

    Pb__Step steps[] = {step_to_message(&chosen), step_to_message(&fallback)};
    Pb__Keeping keeping = PB__KEEPING__INIT;
    keeping.kept = (Pb__Step *[]){&steps[0], &steps[1]};
    keeping.n_kept = COUNT_OF(steps);
    shelf_keep(vault, &keeping);
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &vault->shelf, link) {
        snapshot->inherited = true;
        snapshot->spare = durable;
    }
    if (durable)
        shelf_note_durable(vault, chosen);
}
