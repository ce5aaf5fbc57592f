#include "common/repo/copy.h"

#include "common/base/machine.h"
#include "common/base/text.h"
#include "common/repo/checkpoint.h"
#include "common/repo/marks.h"
#include "common/repo/reader.h"
#include "common/source/native.h"

#define STEP_BYTES (8 * MIB)

enum {
    LEAST_THREADS = 8,
    MOST_THREADS = 32,
    /* A copy may create a step's folder, its root, and the folder around the root. */
    NEW_FOLDERS = 3,
};

struct copied_file {
    struct file_name name;
    struct object *source;
    struct upload *upload;
    uint64_t unwritten;
};

struct copy {
    struct store *from, *to;
    struct checkpoint_index *checkpoint_index;
    struct checkpoint_id tag;
    struct planned_file *planned;
    struct copied_file *files;
    struct copy_progress *progress;

    pthread_mutex_t mutex;
    uint32_t file; /* with `offset`, the next range to copy */
    uint64_t offset;
    struct error error;
};

struct step {
    uint32_t file;
    uint64_t offset, size;
};

/* The files get the names that checkpoint_commit() will put in the manifest. */
static int plan_files(struct copy *copy, struct error *err) {
    size_t count = copy->checkpoint_index->files.count;
    copy->planned = new_array(count, sizeof *copy->planned);
    copy->files = new_array(count, sizeof *copy->files);
    if (!copy->planned || !copy->files)
        return error_memory(err);
    for (size_t i = 0; i < count; i++) {
        const struct stored_file *stored = &copy->checkpoint_index->files.at[i];
        struct checkpoint_id tag;
        if (shard_name_read(stored->name, &tag) == SHARD_NAME_NOT)
            return error_set(err, -EBADMSG, "%s names a file that is no shard", copy->from->path);
        copy->planned[i].rank = (uint32_t)strtoul(stored->name + strlen("shard-"), NULL, 10) - 1;
        copy->planned[i].slot = span_ends_with(span_of(stored->name), ".dcpd") ? SLOT_BARE : 0;
        copy->progress->total += copy->files[i].unwritten = stored->size;
    }
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && copy->planned[end].rank == copy->planned[first].rank)
            end++;
        for (size_t i = first; i < end; i++)
            copy->files[i].name =
                shard_name(copy->tag, copy->planned[i].rank, copy->planned[i].slot,
                           (uint32_t)(i - first), (uint32_t)(end - first));
    }
    return 0;
}

static int write_failed(const struct copy *copy, uint32_t file, int code, struct error *err) {
    return error_system(err, code, "writing %s/%s", copy->to->path, copy->files[file].name.text);
}

static int open_file(struct copy *copy, uint32_t number, struct error *err) {
    struct copied_file *file = &copy->files[number];
    struct file_name temporary = upload_name(copy->tag, 0, number);
    struct upload_options options = {file->name.text, temporary.text, .bulk_size = file->unwritten};
    int r = checkpoint_open_file(copy->from, copy->checkpoint_index, number, &file->source, err);
    if (r == 0 && (r = copy->to->ops->create(copy->to, &options, &file->upload)) < 0)
        return write_failed(copy, number, r, err);
    return r;
}

/* Gives this thread the next range to copy. Returns 1, or 0 when there is no more to do. */
static int claim(struct copy *copy, struct step *step, struct error *err) {
    pthread_mutex_lock(&copy->mutex);
    int r = !copy->error.code && copy->file < copy->checkpoint_index->files.count;
    if (r && copy->progress->cancelled)
        r = error_set(err, -ECANCELED, "the copy was interrupted");
    if (r > 0 && copy->offset == 0 && open_file(copy, copy->file, err) < 0)
        r = error_code(err);
    if (r > 0) {
        uint64_t size = copy->checkpoint_index->files.at[copy->file].size;
        uint64_t most = copy->to->ops->part_size ? copy->to->ops->part_size(size) : STEP_BYTES;
        most = round_up(most, copy->checkpoint_index->block_size);
        *step = (struct step){copy->file, copy->offset, MIN(most, size - copy->offset)};
        copy->offset = copy->offset + step->size < size ? copy->offset + step->size : 0;
        copy->file += copy->offset == 0;
    }
    if (r < 0)
        copy->error = *err;
    pthread_mutex_unlock(&copy->mutex);
    return r;
}

static int close_file(struct copy *copy, uint32_t number, struct error *err) {
    struct copied_file *file = &copy->files[number];
    int r = copy->to->ops->seal(file->upload);
    if (r == 0)
        r = copy->to->ops->finish(file->upload);
    upload_release(file->upload);
    object_close(file->source);
    file->upload = NULL;
    file->source = NULL;
    return r < 0 ? write_failed(copy, number, r, err) : 0;
}

static int copy_step(struct copy *copy, struct step step, struct error *err) {
    struct copied_file *file = &copy->files[step.file];
    size_t room = round_up(step.size + 1, BULK_ALIGNMENT);
    uint8_t *data = aligned_alloc(BULK_ALIGNMENT, room);
    if (!data)
        return error_memory(err);
    memset(data + step.size, 0, room - step.size);
    int r = checkpoint_read(file->source, copy->checkpoint_index, step.file, step.offset, data,
                            step.size, err);
    if (r == 0 &&
        (r = copy->to->ops->write(file->upload, (struct span){data, step.size}, step.offset)) < 0)
        r = write_failed(copy, step.file, r, err);
    free(data);
    if (r < 0)
        return r;
    copy->progress->done += step.size;
    pthread_mutex_lock(&copy->mutex);
    bool last = (file->unwritten -= step.size) == 0;
    pthread_mutex_unlock(&copy->mutex);
    return last ? close_file(copy, step.file, err) : 0;
}

static void *copy_steps(void *argument) {
    struct copy *copy = argument;
    struct step step = {0};
    struct error err;
    int r;
    while ((r = claim(copy, &step, &err)) > 0 && (r = copy_step(copy, step, &err)) == 0)
        continue;
    pthread_mutex_lock(&copy->mutex);
    if (r < 0 && !copy->error.code)
        copy->error = err;
    pthread_mutex_unlock(&copy->mutex);
    return NULL;
}

static int copy_files(struct copy *copy, struct error *err) {
    pthread_t threads[MOST_THREADS];
    unsigned wanted = MAX(copy->from->transfers, copy->to->transfers);
    size_t count = MAX(LEAST_THREADS, MIN(wanted, MOST_THREADS)), started = 0;
    while (started + 1 < count && thread_start(&threads[started], copy_steps, copy) == 0)
        started++;
    copy_steps(copy);
    while (started)
        pthread_join(threads[--started], NULL);
    for (size_t i = 0; i < copy->checkpoint_index->files.count; i++) {
        upload_release(copy->files[i].upload);
        object_close(copy->files[i].source);
    }
    return copy->error.code ? error_copy(err, &copy->error) : 0;
}

static int write_and_commit(struct copy *copy, const struct opened_manifest *manifest,
                            struct error *err) {
    struct commit *commit = NULL;
    struct checkpoint_contents contents = {copy->planned, copy->checkpoint_index->files.count,
                                           manifest->parts, .new_folders = NEW_FOLDERS};
    int r = commit_check_store(copy->to, err);
    if (r == 0 &&
        (r = commit_begin(copy->to, &checkpoint_format, copy->tag, NULL, &commit, err)) == 0 &&
        (r = copy_files(copy, err)) == 0)
        r = checkpoint_commit(commit, &contents, err);
    if (r < 0 && commit)
        commit_cancel(copy->to, &checkpoint_format, copy->tag, NULL);
    commit_free(commit);
    return r;
}

static int add_pins(struct store *to, const struct blobs *pins, struct error *err) {
    int r = 0;
    for (size_t i = 0; (r == 0 || r == -EEXIST) && i < blobs_count(pins); i++)
        r = store_create_mark(to, pin_mark(show_text(blobs_get(pins, i)).text).text);
    if (blobs_count(pins) && (r == 0 || r == -EEXIST))
        r = to->ops->sync(to, 0);
    return r < 0 ? error_system(err, r, "pinning %s", to->path) : 0;
}

int checkpoint_copy(struct store *from, struct store *to, const struct blobs *pins,
                    struct copy_progress *progress, struct error *err) {
    struct copy copy = {from, to, .tag = {random_u64(), random_u64()}, .progress = progress,
                        .mutex = PTHREAD_MUTEX_INITIALIZER};
    struct buffer bytes = {0};
    struct opened_manifest manifest = {0};
    struct checkpoint_stamp there;
    struct error ignored;
    int r = native_read_manifest(from, &bytes, err);
    if (r == 0 && (manifest_open(buffer_span(&bytes), &manifest, err) < 0 ||
                   manifest_unpack(buffer_span(&bytes), &copy.checkpoint_index, err) < 0))
        r = source_prefix_error(from, MANIFEST_NAME, err);
    bool due = r == 0 && copy.checkpoint_index &&
               (native_stamp(to, &there, &ignored) < 0 ||
                !checkpoint_id_equal(there.id, manifest.parts.id));
    if (due && (r = plan_files(&copy, err)) == 0)
        r = write_and_commit(&copy, &manifest, err);
    if (r == 0)
        r = add_pins(to, pins, err);
    free(copy.planned);
    free(copy.files);
    checkpoint_index_unref(copy.checkpoint_index);
    manifest_close(&manifest);
    buffer_free(&bytes);
    return r < 0 ? r : due;
}
