#include <stdio.h>

#include "client/dcpctl/commands.h"
#include "client/dcpctl/output.h"
#include "client/dcpctl/progress.h"
#include "common/base/machine.h"

#define CHUNK (4 * MIB)

enum {
    THREADS = 8
};

struct check {
    struct store *folder;
    const struct checkpoint_index *checkpoint_index;
    pthread_mutex_t mutex;
    uint32_t file; /* with `offset`, the next chunk to check */
    uint64_t offset;
    char **faults; /* for each file, the first that was found */
    bool out_of_memory;
    _Atomic uint64_t done, total;
};

static bool claim(struct check *check, uint32_t *file, uint64_t *offset) {
    pthread_mutex_lock(&check->mutex);
    *file = check->file;
    *offset = check->offset;
    bool any = *file < check->checkpoint_index->files.count;
    if (any && (check->faults[*file] ||
                (check->offset += CHUNK) >= check->checkpoint_index->files.at[*file].size)) {
        check->file++;
        check->offset = 0;
    }
    pthread_mutex_unlock(&check->mutex);
    return any;
}

static void *check_chunks(void *argument) {
    struct check *check = argument;
    uint8_t *data = aligned_alloc(BULK_ALIGNMENT, CHUNK);
    uint32_t file;
    uint64_t offset;
    while (data && claim(check, &file, &offset)) {
        struct error err;
        uint64_t size = MIN(check->checkpoint_index->files.at[file].size - offset, CHUNK);
        struct object *object = NULL;
        int r = checkpoint_open_file(check->folder, check->checkpoint_index, file, &object, &err);
        if (r == 0)
            r = checkpoint_read(object, check->checkpoint_index, file, offset, data, size, &err);
        object_close(object);
        check->done += size;
        pthread_mutex_lock(&check->mutex);
        if (r < 0 && !check->faults[file] && !(check->faults[file] = strdup(err.message)))
            check->out_of_memory = true;
        pthread_mutex_unlock(&check->mutex);
    }
    free(data);
    return NULL;
}

static int report(const struct arguments *arguments, const struct check *check, struct error *err) {
    const struct checkpoint_index *checkpoint_index = check->checkpoint_index;
    json_t *faults = json_array();
    size_t damaged = 0;
    uint64_t bytes = check->total;
    for (size_t i = 0; i < checkpoint_index->files.count; i++) {
        if (!check->faults[i])
            continue;
        damaged++;
        json_array_append_new(faults, json_text(span_of(check->faults[i])));
        if (!arguments->json)
            print_escaped("", span_of(check->faults[i]));
    }
    int r = 0;
    if (arguments->json)
        r = json_print(json_pack("{sb sI sI sO}", "sound", !damaged, "files",
                                 (json_int_t)checkpoint_index->files.count, "bytes",
                                 (json_int_t)bytes, "faults", faults),
                       err);
    else if (!damaged)
        printf("%s is sound: the manifest and %s in shard files match their checksums\n",
               check->folder->path, show_size(bytes).text);
    json_decref(faults);
    if (damaged)
        r = error_set(err, -EBADMSG, "%s is damaged: %zu of %zu shard files failed",
                      check->folder->path, damaged, checkpoint_index->files.count);
    return r;
}

int command_verify(const struct arguments *arguments, struct store *folder,
                   const struct checkpoint_index *checkpoint_index, struct error *err) {
    if (checkpoint_index->kind != SOURCE_NATIVE)
        return error_set(
            err, -ENOTSUP,
            "%s was not saved by dcpd, and has no checksums to verify; `dcpctl inspect` "
            "checks its headers",
            folder->path);
    struct check check = {.folder = folder,
                          .checkpoint_index = checkpoint_index,
                          .mutex = PTHREAD_MUTEX_INITIALIZER,
                          .faults = new_array(checkpoint_index->files.count, sizeof *check.faults)};
    if (!check.faults)
        return error_memory(err);
    for (size_t i = 0; i < checkpoint_index->files.count; i++)
        check.total += checkpoint_index->files.at[i].size;
    struct progress progress = {.doing = "verifying", .done = &check.done, .total = &check.total};
    progress_start(&progress);
    pthread_t threads[THREADS - 1];
    size_t started = 0;
    while (started < COUNT_OF(threads) &&
           thread_start(&threads[started], check_chunks, &check) == 0)
        started++;
    check_chunks(&check);
    while (started)
        pthread_join(threads[--started], NULL);
    progress_end(&progress);

    int r = check.out_of_memory || check.file < checkpoint_index->files.count
                ? error_memory(err)
                : report(arguments, &check, err);
    for (size_t i = 0; i < checkpoint_index->files.count; i++)
        free(check.faults[i]);
    free(check.faults);
    return r;
}
