#include "daemon/snapshot/flush_writer.h"

#include <inttypes.h>

#include "common/base/machine.h"
#include "common/repo/commit.h"
#include "daemon/snapshot/buffers.h"
#include "daemon/transfer/pipeline.h"

struct output {
    struct snapshot_buffer *buffer;
    struct rank_files planned;
    struct stream_files files;
    struct allocation allocation;
    struct pipeline pipeline;
};

struct flush_writer {
    struct snapshot_cache *cache;
    int64_t step;
    struct checkpoint_id tag;
    uint64_t polled_ms, written;
    struct error error;
    bool finished;

    struct work work;
    bool opening;
    struct store *folder;
    struct error opening_error;
    TAILQ_ENTRY(flush_writer) link;
    size_t count;
    struct output outputs[];
};

/* Whether the checksums that the pipeline has computed while writing are those of the snapshot. */
static bool is_intact(const struct output *output) {
    const Pb__SnapshotBuffer *record = output->buffer->record;
    return !record->n_checksums || memcmp(output->files.checksums, record->checksums,
                                          record->n_checksums * sizeof *record->checksums) == 0;
}

static void release(struct flush_writer *writer) {
    struct node *node = writer->cache->node;
    for (size_t i = 0; i < writer->count; i++) {
        stream_files_free(&writer->outputs[i].files);
        rank_files_free(&writer->outputs[i].planned);
        snapshot_buffer_unref(writer->outputs[i].buffer);
    }
    store_unref(writer->folder);
    node->metrics.bytes_written += writer->written;
    writer->finished = true;
}

static void advance(void *context, const struct error *err) {
    struct flush_writer *writer = context;
    if (err && !writer->error.code)
        writer->error = *err;
    writer->cache->progress_ms = writer->cache->node->progress_ms = now_ms();
    for (size_t i = 0; !writer->error.code && i < writer->count; i++) {
        const struct output *output = &writer->outputs[i];
        if (output->pipeline.phase != PIPELINE_DONE)
            return;
        if (!is_intact(output))
            error_format(&writer->error, -EBADMSG, 0,
                         "the staging buffer of rank %u has changed in memory since step %" PRId64,
                         output->buffer->record->rank, writer->step);
    }
    bool quiet = !writer->opening;
    for (size_t i = 0; writer->error.code && i < writer->count; i++) {
        pipeline_cancel(&writer->outputs[i].pipeline);
        quiet &= writer->outputs[i].pipeline.phase == PIPELINE_STOPPED;
    }
    if (quiet)
        release(writer);
}

/* The headers are in the staging buffer already. */
static bool start_output(struct flush_writer *writer, struct output *output) {
    const Pb__SnapshotBuffer *record = output->buffer->record;
    struct rank_files *planned = &output->planned;
    for (uint32_t i = 0; i < record->n_slots; i++) {
        struct shard_file file = {.slot = record->slots[i], .size = record->sizes[i]};
        if (!vec_push(&planned->files, file) ||
            !vec_push(&planned->segments, (struct segment){i, 0, planned->stream_size, file.size}))
            return false;
        planned->stream_size += round_up(file.size, BLOCK_SIZE_DEFAULT);
    }
    if (!stream_files_init_write(&output->files, writer->folder, planned, writer->tag,
                                 record->rank))
        return false;
    output->allocation = allocation_of(output->buffer->staging, planned->stream_size);
    output->pipeline = (struct pipeline){
        .workers = writer->cache->node->workers,
        .files = &output->files,
        .depth = pipeline_depth(writer->cache->node->io_threads, writer->folder, writer->count),
        .bytes_moved = &writer->written,
        .changed = advance,
        .context = writer};
    pipeline_start(&output->pipeline);
    pipeline_feed(&output->pipeline, &output->allocation, planned->stream_size);
    return true;
}

static void open_folder(struct work *work) {
    struct flush_writer *writer = CONTAINER_OF(work, struct flush_writer, work);
    struct error *err = &writer->opening_error;
    if (root_open_step(writer->cache->root.store, writer->step, 0, &writer->folder, err) == 0)
        commit_check_begun(writer->folder, writer->tag, true, err);
}

static void opened(struct work *work) {
    struct flush_writer *writer = CONTAINER_OF(work, struct flush_writer, work);
    writer->opening = false;
    if (!writer->error.code)
        writer->error = writer->opening_error;
    for (size_t i = 0; !writer->error.code && i < writer->count; i++)
        if (!start_output(writer, &writer->outputs[i]))
            (void)error_memory(&writer->error);
    advance(writer, NULL);
}

static int start(struct snapshot_cache *cache, const struct snapshot *snapshot,
                 const Pb__WriteBuffers *request, struct flush_writer **out, struct error *err) {
    for (size_t i = 0; snapshot && i < request->n_ranks; i++)
        if (request->ranks[i] == snapshot->world_size ||
            !snapshot_find_buffer(snapshot, request->ranks[i]))
            snapshot = NULL;
    if (!snapshot)
        return error_set(err, -ENOENT, "it no longer has that step");
    struct flush_writer *writer =
        calloc(1, sizeof *writer + request->n_ranks * sizeof *writer->outputs);
    if (!writer)
        return error_memory(err);
    writer->cache = cache;
    writer->step = snapshot->step.step;
    checkpoint_id_read(&writer->tag, from_binary(request->tag));
    for (; writer->count < request->n_ranks; writer->count++) {
        struct output *output = &writer->outputs[writer->count];
        output->buffer =
            snapshot_buffer_ref(snapshot_find_buffer(snapshot, request->ranks[writer->count]));
        output->pipeline.phase = PIPELINE_STOPPED;
    }
    writer->opening = true;
    writer->work = (struct work){.run = open_folder, .done = opened};
    work_submit(cache->node->workers, &writer->work);
    TAILQ_INSERT_TAIL(&cache->writers, writer, link);
    *out = writer;
    return 0;
}

int flush_writer_poll(struct snapshot_cache *cache, const struct snapshot *snapshot,
                      const Pb__WriteBuffers *request, Pb__WriteProgress *progress,
                      struct error *err) {
    struct flush_writer *writer;
    TAILQ_FOREACH(writer, &cache->writers, link)
        if (span_equal(checkpoint_id_span(&writer->tag), from_binary(request->tag)))
            break;
    int r = writer ? 0 : start(cache, snapshot, request, &writer, err);
    if (r != 0)
        return r;
    writer->polled_ms = now_ms();
    progress->written = writer->written;
    progress->finished = writer->finished;
    return writer->finished && writer->error.code ? error_copy(err, &writer->error) : 0;
}

void flush_writers_tick(struct snapshot_cache *cache, uint64_t now) {
    struct flush_writer *writer, *next;
    TAILQ_FOREACH_SAFE(writer, &cache->writers, link, next) {
        /* The leader may be waiting that long for a node that has fallen silent. */
        if (now < writer->polled_ms + 2 * cache->owner.silence_ms)
            continue;
        if (writer->finished) {
            TAILQ_REMOVE(&cache->writers, writer, link);
            free(writer);
        } else if (!writer->error.code) {
            advance(writer, &(struct error){-ETIMEDOUT, "the flush was given up"});
        }
    }
}

bool flush_writers_busy(const struct snapshot_cache *cache) {
    const struct flush_writer *writer;
    TAILQ_FOREACH(writer, &cache->writers, link)
        if (!writer->finished)
            return true;
    return false;
}
