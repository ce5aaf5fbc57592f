/* Writing an export's files, a window at a time on each of a few threads. */
#include "common/base/machine.h"
#include "common/export/window.h"

#define WINDOW_LEAST (8 * MIB)
#define WINDOW_MOST (96 * MIB)
#define ALL_WINDOWS (384 * MIB)

enum {
    THREADS = 8
};

struct writer {
    const struct output *output;
    uint64_t window_size;
    uint64_t *unwritten; /* the bytes left to write in each file */

    pthread_mutex_t mutex; /* guards `unwritten` and the fields below */
    size_t file;           /* with `offset`, the next window */
    uint64_t offset;
    struct error error;
};

static int failed(const struct writer *writer, int code, struct error *err) {
    return error_system(err, code, "writing a file in %s", writer->output->export->out->path);
}

static int create(struct writer *writer, size_t file, struct error *err) {
    const struct output *output = writer->output;
    writer->unwritten[file] = output->files.at[file].size;
    int r = output_create_file(output, file, &output->files.at[file].upload);
    return r < 0 ? failed(writer, r, err) : 0;
}

/* Gives this thread the next window. Returns 1, or 0 if there is none left. */
static int claim(struct writer *writer, size_t *file, uint64_t *begin, struct error *err) {
    const struct output *output = writer->output;
    pthread_mutex_lock(&writer->mutex);
    *file = writer->file;
    *begin = writer->offset;
    int r = !writer->error.code && *file < output->files.count;
    if (r && output->export->cancelled)
        r = error_set(err, -ECANCELED, "the export was interrupted");
    else if (r && *begin == 0 && create(writer, *file, err) < 0)
        r = error_code(err);
    else if (r && (writer->offset += writer->window_size) >= output->files.at[*file].size) {
        writer->file++;
        writer->offset = 0;
    }
    if (r < 0)
        writer->error = *err;
    pthread_mutex_unlock(&writer->mutex);
    return r;
}

static int write_window(struct writer *writer, struct window *window, size_t file, uint64_t begin,
                        struct error *err) {
    const struct store_ops *ops = writer->output->export->out->ops;
    const struct output_file *planned = &writer->output->files.at[file];
    uint64_t size = MIN(planned->size - begin, writer->window_size);
    int r = window_fill(window, planned, begin, begin + size, err);
    if (r < 0)
        return r;
    r = ops->write(planned->upload, (struct span){window->data, size}, begin);
    if (r < 0)
        return failed(writer, r, err);
    writer->output->export->done += size;

    pthread_mutex_lock(&writer->mutex);
    bool last = (writer->unwritten[file] -= size) == 0;
    pthread_mutex_unlock(&writer->mutex);
    r = last ? ops->seal(planned->upload) : 0;
    return r < 0 ? failed(writer, r, err) : 0;
}

static void *write_windows(void *argument) {
    struct writer *writer = argument;
    struct window window;
    struct error err;
    int r = window_init(&window, writer->output, writer->window_size) ? 0 : error_memory(&err);
    size_t file;
    uint64_t begin;
    while (r == 0 && (r = claim(writer, &file, &begin, &err)) > 0)
        r = write_window(writer, &window, file, begin, &err);
    window_free(&window);
    pthread_mutex_lock(&writer->mutex);
    if (r < 0 && !writer->error.code)
        writer->error = err;
    pthread_mutex_unlock(&writer->mutex);
    return NULL;
}

int output_write(const struct output *output, struct error *err) {
    /* A window may need a little of every stored file, and each read is of whole blocks, so more
     * files call for a larger window. */
    uint64_t wanted =
        4 * output->checkpoint_index->files.count * output->checkpoint_index->block_size;
    struct writer writer = {.output = output,
                            .window_size = MIN(MAX(wanted, WINDOW_LEAST), WINDOW_MOST),
                            .unwritten = new_array(output->files.count, sizeof *writer.unwritten),
                            .mutex = PTHREAD_MUTEX_INITIALIZER};
    if (!writer.unwritten)
        return error_memory(err);
    size_t count = MIN(MIN(ALL_WINDOWS / writer.window_size, THREADS),
                       divide_up(output->export->total, writer.window_size));
    pthread_t threads[THREADS];
    size_t started = 0;
    while (started + 1 < count && thread_start(&threads[started], write_windows, &writer) == 0)
        started++;
    write_windows(&writer);
    while (started)
        pthread_join(threads[--started], NULL);

    free(writer.unwritten);
    return writer.error.code ? error_copy(err, &writer.error) : 0;
}
