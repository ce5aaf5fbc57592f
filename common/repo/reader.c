#include "common/repo/reader.h"

#include <inttypes.h>

#include "common/copy/crc.h"
#include "common/repo/view_fill.h"

/* The most stored bytes that are converted at a time. */
#define STEP_BYTES (2 * MIB)

int checkpoint_open_file(struct store *store, const struct checkpoint_index *checkpoint_index,
                         uint32_t file, struct object **out, struct error *err) {
    const struct stored_file *stored = &checkpoint_index->files.at[file];
    struct object *object = NULL;
    int r = store_open(store, stored->name,
                       READ_BULK | (checkpoint_index->kind == SOURCE_NATIVE ? 0 : READ_CACHED),
                       &object);
    uint64_t size = r == 0 ? object->status.size : 0;
    /* The metadata of a torch DCP checkpoint gives only a lower bound for a file's size. */
    if (r == 0 && (size == stored->size ||
                   (checkpoint_index->kind == SOURCE_TORCH_DCP && size > stored->size))) {
        *out = object;
        return 0;
    }
    object_close(object);

    struct shown name = show_text(span_of(stored->name));
    struct shown holds = checkpoint_index_show_range(checkpoint_index, file, 0, stored->size);
    if (r < 0)
        return error_system(err, r, "opening %s/%s, which holds %s", store->path, name.text,
                            holds.text);
    return error_set(err, -EBADMSG,
                     "%s/%s, which holds %s, has %" PRIu64 " bytes but was saved with %" PRIu64
                     "; restore the file or use another checkpoint",
                     store->path, name.text, holds.text, size, stored->size);
}

static int compare(const struct store *store, const struct checkpoint_index *checkpoint_index,
                   uint32_t file, uint64_t at, uint32_t checksum, struct error *err) {
    const struct stored_file *stored = &checkpoint_index->files.at[file];
    if (checksum == stored->checksums[at / checkpoint_index->block_size])
        return 0;
    uint64_t end = MIN(at + checkpoint_index->block_size, stored->size);
    return error_set(err, -EBADMSG,
                     "%s/%s is damaged: the block at byte %" PRIu64
                     ", which holds %s, has the wrong checksum; restore the file or use "
                     "another checkpoint",
                     store->path, show_text(span_of(stored->name)).text, at,
                     checkpoint_index_show_range(checkpoint_index, file, at, end).text);
}

/* `skipped` is NULL, or says for each block whether to leave it out. */
static int check_blocks(const struct store *store, const struct checkpoint_index *checkpoint_index,
                        uint32_t file, uint64_t offset, struct span data, const bool *skipped,
                        struct error *err) {
    uint64_t size = checkpoint_index->block_size;
    int r = 0;
    for (size_t done = 0; r == 0 && checkpoint_index->files.at[file].checksums && done < data.size;
         done += size) {
        struct span block = {data.data + done, MIN(data.size - done, size)};
        if (!skipped || !skipped[done / size])
            r = compare(store, checkpoint_index, file, offset + done, checksum_of(block), err);
    }
    return r;
}

static int read_unchecked(struct object *object, const struct checkpoint_index *checkpoint_index,
                          uint32_t file, uint64_t offset, uint8_t *data, size_t size,
                          struct error *err) {
    const struct store *store = object->store;
    int r = object_read(object, data, size, offset);
    if (r < 0)
        return error_system(
            err, r, "reading %s from %s/%s",
            checkpoint_index_show_range(checkpoint_index, file, offset, offset + size).text,
            store->path, show_text(span_of(checkpoint_index->files.at[file].name)).text);
    return 0;
}

int checkpoint_read(struct object *object, const struct checkpoint_index *checkpoint_index,
                    uint32_t file, uint64_t offset, uint8_t *data, size_t size, struct error *err) {
    int r = read_unchecked(object, checkpoint_index, file, offset, data, size, err);
    return r < 0 ? r
                 : check_blocks(object->store, checkpoint_index, file, offset,
                                (struct span){data, size}, NULL, err);
}

bool reader_init(struct reader *reader, struct store *store,
                 const struct checkpoint_index *checkpoint_index, const vec_views *views) {
    *reader = (struct reader){.store = store,
                              .checkpoint_index = checkpoint_index,
                              .views = views,
                              .objects =
                                  new_array(checkpoint_index->files.count, sizeof *reader->objects),
                              .mutex = PTHREAD_MUTEX_INITIALIZER};
    return reader->objects;
}

static const struct view *view_of(const struct reader *reader, uint32_t file) {
    size_t count = reader->checkpoint_index->files.count;
    return file < count ? NULL : &reader->views->at[file - count];
}

int reader_open(struct reader *reader, uint32_t file, struct error *err) {
    const struct view *view = view_of(reader, file);
    if (view) {
        int r = reader_open(reader, view->file, err);
        return r < 0 || view->kind == VIEW_CAST ? r : reader_open(reader, view->scale_file, err);
    }
    if (reader->objects[file])
        return 0;
    if (!vec_reserve(&reader->opened, 1))
        return error_memory(err);
    int r = checkpoint_open_file(reader->store, reader->checkpoint_index, file,
                                 &reader->objects[file], err);
    if (r < 0)
        return r;
    reader->opened.at[reader->opened.count++] = file;
    return 0;
}

static struct scratch take_scratch(struct reader *reader) {
    pthread_mutex_lock(&reader->mutex);
    struct scratch scratch =
        reader->spare.count ? reader->spare.at[--reader->spare.count] : (struct scratch){0};
    pthread_mutex_unlock(&reader->mutex);
    return scratch;
}

static void give_scratch(struct reader *reader, struct scratch scratch) {
    pthread_mutex_lock(&reader->mutex);
    if (!vec_push(&reader->spare, scratch))
        free(scratch.data);
    pthread_mutex_unlock(&reader->mutex);
}

/* Reads any range of a stored file, and points to it within the scratch memory. */
static int fetch(struct reader *reader, uint32_t file, struct byte_range range,
                 struct scratch *scratch, const uint8_t **out, struct error *err) {
    const struct stored_file *stored = &reader->checkpoint_index->files.at[file];
    uint64_t unit = stored->checksums ? reader->checkpoint_index->block_size : BULK_ALIGNMENT;
    uint64_t begin = round_down(range.begin, unit), end = round_up(range.end, unit);
    if (scratch->size < end - begin) {
        free(scratch->data);
        scratch->size = MAX(end - begin, STEP_BYTES + 2 * unit);
        if (!(scratch->data = aligned_alloc(BULK_ALIGNMENT, scratch->size))) {
            scratch->size = 0;
            return error_memory(err);
        }
    }
    *out = scratch->data + (range.begin - begin);
    return reader_read(reader, file, begin, scratch->data, MIN(end, stored->size) - begin, err);
}

static int read_view(struct reader *reader, const struct view *view, uint64_t offset, uint8_t *data,
                     size_t size, struct error *err) {
    uint64_t width = dtype_get(view->to)->size, step = STEP_BYTES / dtype_get(view->from)->size;
    struct scratch for_data = take_scratch(reader), for_scales = take_scratch(reader);
    int r = 0;
    for (uint64_t first = offset / width, end = (offset + size) / width; r == 0 && first < end;
         first += step, data += step * width) {
        uint64_t count = MIN(step, end - first);
        const uint8_t *stored = NULL, *scales = NULL;
        r = fetch(reader, view->file, view_data_range(view, first, count), &for_data, &stored, err);
        if (r == 0 && view->kind != VIEW_CAST)
            r = fetch(reader, view->scale_file, view_scale_range(view, first, count), &for_scales,
                      &scales, err);
        if (r == 0)
            view_fill(view, first, count, stored, scales, data);
    }
    give_scratch(reader, for_scales);
    give_scratch(reader, for_data);
    return r;
}

int reader_read_but(struct reader *reader, uint32_t file, uint64_t offset, uint8_t *data,
                    size_t size, const bool *unchecked, struct error *err) {
    const struct view *view = view_of(reader, file);
    if (view)
        return read_view(reader, view, offset, data, size, err);
    int r = read_unchecked(reader->objects[file], reader->checkpoint_index, file, offset, data,
                           size, err);
    return r < 0 ? r
                 : check_blocks(reader->store, reader->checkpoint_index, file, offset,
                                (struct span){data, size}, unchecked, err);
}

int reader_read(struct reader *reader, uint32_t file, uint64_t offset, uint8_t *data, size_t size,
                struct error *err) {
    return reader_read_but(reader, file, offset, data, size, NULL, err);
}

int reader_check(const struct reader *reader, uint32_t file, uint64_t offset, struct span data,
                 struct error *err) {
    return view_of(reader, file) ? 0
                                 : check_blocks(reader->store, reader->checkpoint_index, file,
                                                offset, data, NULL, err);
}

int reader_compare(const struct reader *reader, uint32_t file, uint64_t offset, uint32_t checksum,
                   struct error *err) {
    return compare(reader->store, reader->checkpoint_index, file, offset, checksum, err);
}

void reader_close(struct reader *reader) {
    while (reader->opened.count) {
        struct object **object = &reader->objects[reader->opened.at[--reader->opened.count]];
        object_close(*object);
        *object = NULL;
    }
}

void reader_free(struct reader *reader) {
    for (size_t i = 0; i < reader->spare.count; i++)
        free(reader->spare.at[i].data);
    vec_free(&reader->spare);
    vec_free(&reader->opened);
    free(reader->objects);
}
