#include "daemon/snapshot/writing.h"

#include <inttypes.h>

#include "common/base/machine.h"
#include "common/repo/commit.h"
#include "daemon/io/pump.h"

struct outflow {
    struct piece *piece;
    struct rank_files planned;
    struct stream_files files;
    struct lease lease;
    struct pump pump;
};

struct writing {
    struct vault *vault;
    int64_t step;
    struct checkpoint_id tag;
    uint64_t asked_ms, written;
    struct error error;
    bool over;

    struct work work;
    bool opening;
    struct store *folder;
    struct error opening_error;
    TAILQ_ENTRY(writing) link;
    size_t count;
    struct outflow outflows[];
};

/* The pump has taken the checksums anew. */
static bool is_sound(const struct outflow *outflow) {
    const Pb__Piece *record = outflow->piece->record;
    return !record->n_checksums || memcmp(outflow->files.checksums, record->checksums,
                                          record->n_checksums * sizeof *record->checksums) == 0;
}

static void release(struct writing *writing) {
    struct daemon *daemon = writing->vault->daemon;
    for (size_t i = 0; i < writing->count; i++) {
        stream_files_free(&writing->outflows[i].files);
        rank_files_free(&writing->outflows[i].planned);
        piece_unref(writing->outflows[i].piece);
    }
    store_unref(writing->folder);
    daemon->tally.bytes_written += writing->written;
    writing->over = true;
}

static void advance(void *context, const struct error *err) {
    struct writing *writing = context;
    if (err && !writing->error.code)
        writing->error = *err;
    writing->vault->progress_ms = writing->vault->daemon->progress_ms = now_ms();
    for (size_t i = 0; !writing->error.code && i < writing->count; i++) {
        const struct outflow *outflow = &writing->outflows[i];
        if (outflow->pump.phase != PUMP_DONE)
            return;
        if (!is_sound(outflow))
            error_format(&writing->error, -EBADMSG, 0,
                         "the staging buffer of rank %u has changed in memory since step %" PRId64,
                         outflow->piece->record->rank, writing->step);
    }
    bool quiet = !writing->opening;
    for (size_t i = 0; writing->error.code && i < writing->count; i++) {
        pump_cancel(&writing->outflows[i].pump);
        quiet &= writing->outflows[i].pump.phase == PUMP_STOPPED;
    }
    if (quiet)
        release(writing);
}

/* The headers are in the staging buffer already. */
static bool start_outflow(struct writing *writing, struct outflow *outflow) {
    const Pb__Piece *record = outflow->piece->record;
    struct rank_files *planned = &outflow->planned;
    for (uint32_t i = 0; i < record->n_slots; i++) {
        struct shard_file file = {.slot = record->slots[i], .size = record->sizes[i]};
        if (!vec_push(&planned->files, file) ||
            !vec_push(&planned->segments, (struct segment){i, 0, planned->stream_size, file.size}))
            return false;
        planned->stream_size += round_up(file.size, BLOCK_SIZE_DEFAULT);
    }
    if (!stream_files_init_write(&outflow->files, writing->folder, planned, writing->tag,
                                 record->rank))
        return false;
    outflow->lease = lease_of(outflow->piece->staging, planned->stream_size);
    outflow->pump = (struct pump){
        .workers = writing->vault->daemon->workers,
        .files = &outflow->files,
        .depth = pump_share(writing->vault->daemon->io_threads, writing->folder, writing->count),
        .bytes_moved = &writing->written,
        .changed = advance,
        .context = writing};
    pump_start(&outflow->pump);
    pump_feed(&outflow->pump, &outflow->lease, planned->stream_size);
    return true;
}

static void open_folder(struct work *work) {
    struct writing *writing = CONTAINER_OF(work, struct writing, work);
    struct error *err = &writing->opening_error;
    if (root_open_step(writing->vault->root.store, writing->step, 0, &writing->folder, err) == 0)
        commit_check_begun(writing->folder, writing->tag, true, err);
}

static void opened(struct work *work) {
    struct writing *writing = CONTAINER_OF(work, struct writing, work);
    writing->opening = false;
    if (!writing->error.code)
        writing->error = writing->opening_error;
    for (size_t i = 0; !writing->error.code && i < writing->count; i++)
        if (!start_outflow(writing, &writing->outflows[i]))
            (void)error_memory(&writing->error);
    advance(writing, NULL);
}

static int start(struct vault *vault, const struct snapshot *snapshot, const Pb__Ask *ask,
                 struct writing **out, struct error *err) {
    for (size_t i = 0; snapshot && i < ask->n_ranks; i++)
        if (ask->ranks[i] == snapshot->world_size || !snapshot_piece(snapshot, ask->ranks[i]))
            snapshot = NULL;
    if (!snapshot)
        return error_set(err, -ENOENT, "it no longer has that step");
    struct writing *writing = calloc(1, sizeof *writing + ask->n_ranks * sizeof *writing->outflows);
    if (!writing)
        return error_memory(err);
    writing->vault = vault;
    writing->step = snapshot->step.step;
    checkpoint_id_read(&writing->tag, from_binary(ask->tag));
    for (; writing->count < ask->n_ranks; writing->count++) {
        struct outflow *outflow = &writing->outflows[writing->count];
        outflow->piece = piece_ref(snapshot_piece(snapshot, ask->ranks[writing->count]));
        outflow->pump.phase = PUMP_STOPPED;
    }
    writing->opening = true;
    writing->work = (struct work){.run = open_folder, .done = opened};
    work_submit(vault->daemon->workers, &writing->work);
    TAILQ_INSERT_TAIL(&vault->writings, writing, link);
    *out = writing;
    return 0;
}

int writing_ask(struct vault *vault, const struct snapshot *snapshot, const Pb__Ask *ask,
                Pb__Answer *answer, struct error *err) {
    struct writing *writing;
    TAILQ_FOREACH(writing, &vault->writings, link)
        if (span_equal(checkpoint_id_span(&writing->tag), from_binary(ask->tag)))
            break;
    int r = writing ? 0 : start(vault, snapshot, ask, &writing, err);
    if (r != 0)
        return r;
    writing->asked_ms = now_ms();
    answer->written = writing->written;
    answer->finished = writing->over;
    return writing->over && writing->error.code ? error_copy(err, &writing->error) : 0;
}

void writings_tick(struct vault *vault, uint64_t now) {
    struct writing *writing, *next;
    TAILQ_FOREACH_SAFE(writing, &vault->writings, link, next) {
        /* The leader may be waiting that long for a node that has fallen silent. */
        if (now < writing->asked_ms + 2 * vault->tenant.silence_ms)
            continue;
        if (writing->over) {
            TAILQ_REMOVE(&vault->writings, writing, link);
            free(writing);
        } else if (!writing->error.code) {
            advance(writing, &(struct error){-ETIMEDOUT, "the flush was given up"});
        }
    }
}

bool writings_busy(const struct vault *vault) {
    const struct writing *writing;
    TAILQ_FOREACH(writing, &vault->writings, link)
        if (!writing->over)
            return true;
    return false;
}
