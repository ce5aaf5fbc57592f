#include "daemon/snapshot/recall.h"

#include "common/format/manifest.h"
#include "common/format/shard_file.h"
#include "common/storage/folder.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/caller.h"
#include "daemon/snapshot/shelf.h"

struct recall {
    unsigned references; /* on the loop's thread */
    struct vault *vault;
    struct step_id step;
    Pb__Offer *offer;
    Pb__Roster *roster;
    struct snapshot local;
    uint64_t silence_ms;
    atomic_bool cancelled;

    pthread_mutex_t mutex;
    VEC(struct caller) idle;
    TAILQ_ENTRY(recall) link;
};

/* What a descriptor of this storage stands for. A file lives no longer than its folder. */
struct handle {
    struct recall *recall; /* NULL if it is free */
    bool is_folder;
    uint32_t rank;
    const struct piece *piece; /* NULL if it is on another node */
    uint64_t offset, size;
};

static pthread_mutex_t handles_mutex = PTHREAD_MUTEX_INITIALIZER;
static VEC(struct handle) handles;

static int handle_add(struct handle handle) {
    pthread_mutex_lock(&handles_mutex);
    size_t index = 0;
    while (index < handles.count && handles.at[index].recall)
        index++;
    bool added = index < handles.count || vec_push(&handles, handle);
    if (added)
        handles.at[index] = handle;
    pthread_mutex_unlock(&handles_mutex);
    return added ? (int)index : -ENOMEM;
}

static struct handle handle_get(int descriptor, bool take) {
    pthread_mutex_lock(&handles_mutex);
    struct handle handle = handles.at[descriptor];
    if (take)
        handles.at[descriptor].recall = NULL;
    pthread_mutex_unlock(&handles_mutex);
    return handle;
}

static void recall_unref(struct recall *recall) {
    if (--recall->references)
        return;
    for (size_t i = 0; i < recall->idle.count; i++)
        caller_close(&recall->idle.at[i]);
    vec_free(&recall->idle);
    snapshot_empty(&recall->local);
    message_free(recall->offer);
    message_free(recall->roster);
    recall->vault->busy--;
    free(recall);
}

static struct caller take_caller(struct recall *recall, uint32_t rank) {
    struct caller caller = caller_make(recall->vault, recall->roster, recall->offer->holders[rank],
                                       recall->silence_ms, &recall->cancelled);
    pthread_mutex_lock(&recall->mutex);
    for (size_t i = 0; i < recall->idle.count; i++) {
        if (recall->idle.at[i].to == caller.to) {
            caller = recall->idle.at[i];
            recall->idle.at[i] = recall->idle.at[--recall->idle.count];
            break;
        }
    }
    pthread_mutex_unlock(&recall->mutex);
    return caller;
}

/* Storage can give only a code, so the cause goes to the log. */
static int give_caller(struct recall *recall, struct caller *caller, const struct error *err) {
    pthread_mutex_lock(&recall->mutex);
    if (!vec_push(&recall->idle, *caller))
        caller_close(caller);
    pthread_mutex_unlock(&recall->mutex);
    if (err->code)
        log_line(LOG_WARNING, "a snapshot cannot be fetched: %s", err->message);
    return err->code ? -EREMOTEIO : 0;
}

static bool find_rank(const struct recall *recall, const char *name, uint32_t *rank,
                      uint32_t *slot) {
    *rank = recall->local.world_size;
    *slot = 0;
    return strcmp(name, MANIFEST_NAME) == 0 ||
           (memory_name_read(name, rank, slot) && *rank < recall->local.world_size);
}

static int open_file(int folder, const char *name, unsigned flags, mode_t mode) {
    (void)flags;
    (void)mode;
    struct handle file = {.recall = handle_get(folder, false).recall};
    uint32_t slot;
    if (!find_rank(file.recall, name, &file.rank, &slot))
        return -ENOENT;
    file.piece = snapshot_piece(&file.recall->local, file.rank);
    const Pb__Piece *record = file.piece ? file.piece->record : NULL;
    Pb__Answer *answer = NULL;
    int r = 0;
    if (!record) {
        struct caller caller = take_caller(file.recall, file.rank);
        struct error err = {0};
        caller_describe(&caller, file.recall->step, file.rank, &answer, &record, &err);
        r = give_caller(file.recall, &caller, &err);
    }
    if (r == 0)
        r = piece_find_file(record, slot, &file.offset, &file.size) ? handle_add(file) : -ENOENT;
    message_free(answer);
    return r;
}

static int file_status(int file, struct file_status *status) {
    *status = (struct file_status){handle_get(file, false).size, 0};
    return 0;
}

static ssize_t read_file(int descriptor, void *data, size_t size, uint64_t offset) {
    struct handle file = handle_get(descriptor, false);
    size = offset < file.size ? MIN(size, file.size - offset) : 0;
    if (!size)
        return 0;
    if (file.piece) {
        memcpy(data, file.piece->image->data + file.offset + offset, size);
        return (ssize_t)size;
    }
    struct caller caller = take_caller(file.recall, file.rank);
    struct error err = {0};
    caller_read(&caller, file.recall->step, file.rank, file.offset + offset, data, size, &err);
    int r = give_caller(file.recall, &caller, &err);
    return r < 0 ? r : (ssize_t)size;
}

/* A folder is closed on the loop's thread. */
static int close_handle(int descriptor) {
    struct handle handle = handle_get(descriptor, true);
    if (handle.is_folder)
        recall_unref(handle.recall);
    return 0;
}

static const struct storage storage = {
    .open = open_file, .status = file_status, .read = read_file, .close = close_handle};

struct piece *recall_locate(const struct folder *folder, const char *name, uint64_t *offset) {
    uint32_t rank, slot;
    uint64_t size;
    const struct recall *recall =
        folder->storage == &storage ? handle_get(folder->descriptor, false).recall : NULL;
    struct piece *piece = recall && find_rank(recall, name, &rank, &slot)
                              ? snapshot_piece(&recall->local, rank)
                              : NULL;
    return piece && piece->image && piece_find_file(piece->record, slot, offset, &size) ? piece
                                                                                        : NULL;
}

static struct recall *find(const struct vault *vault, struct checkpoint_id id) {
    struct recall *recall;
    TAILQ_FOREACH(recall, &vault->recalls, link)
        if (checkpoint_id_equal(recall->step.id, id))
            break;
    return recall;
}

int recall_turn(const struct job *job, struct turn *turn, const Pb__Folder *message,
                struct error *err) {
    if (!message->snapshot.len)
        return 0;
    struct recall *recall = job->vault ? find(job->vault, turn->snapshot) : NULL;
    if (!recall)
        return error_set(err, -ESTALE, "the snapshot is no longer on offer; resume again");
    struct buffer path = {0};
    buffer_print(&path, "%s/%s in memory", turn->folder.path, step_name(recall->step.step).text);
    int descriptor = path.failed ? -1 : handle_add((struct handle){recall, .is_folder = true});
    if (descriptor < 0) {
        buffer_free(&path);
        return error_memory(err);
    }
    recall->references++;
    folder_free(&turn->folder);
    turn->folder = (struct folder){&storage, descriptor, (char *)path.at, NULL};
    return 0;
}

static bool add(struct vault *vault, const Pb__Offer *offer) {
    struct recall *recall = malloc(sizeof *recall);
    if (!recall)
        return false;
    *recall = (struct recall){.references = 1,
                              .vault = vault,
                              .step = step_from_message(offer->step),
                              .offer = message_copy(offer),
                              .roster = message_copy(vault->roster),
                              .local.world_size = (uint32_t)offer->n_holders - 1,
                              .silence_ms = vault->tenant.silence_ms,
                              .mutex = PTHREAD_MUTEX_INITIALIZER};
    vault->busy++;
    TAILQ_INSERT_TAIL(&vault->recalls, recall, link);
    const struct snapshot *held = shelf_find(vault, recall->step.id);
    bool ok = recall->offer && recall->roster;
    for (size_t i = 0; ok && held && i < held->pieces.count; i++)
        ok = shelf_put(&recall->local, piece_ref(held->pieces.at[i]));
    return ok;
}

bool recalls_set(struct vault *vault, Pb__Offer *const *offers, size_t count) {
    recalls_clear(vault);
    bool ok = vault->roster;
    for (size_t i = 0; ok && i < count; i++)
        ok = !offers[i]->n_holders || add(vault, offers[i]);
    if (!ok)
        recalls_clear(vault);
    return ok;
}

void recalls_clear(struct vault *vault) {
    for (struct recall *recall; (recall = TAILQ_FIRST(&vault->recalls));) {
        TAILQ_REMOVE(&vault->recalls, recall, link);
        recall->cancelled = true;
        recall_unref(recall);
    }
}

void recalls_adopt(struct vault *vault, struct step_id chosen) {
    const struct recall *recall = find(vault, chosen.id), *spare = recall;
    bool durable = recall && recall->offer->durable;
    while (spare && !durable && !spare->offer->doubled)
        spare = TAILQ_NEXT(spare, link);
    struct step_id fallback = spare ? spare->step : NO_STEP;
    recalls_clear(vault);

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
