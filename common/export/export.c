#include "common/export/export.h"

#include <unistd.h>

#include "common/base/machine.h"
#include "common/export/output.h"
#include "common/format/manifest.h"
#include "common/source/stock.h"
#include "common/storage/commit.h"
#include "proto/message.h"

int export_new(const Pb__Export *options, int out, int copy_from, struct export **made,
               struct error *err) {
    struct buffer packed = {0};
    message_pack(options, &packed);
    struct export *export = packed.failed ? NULL : calloc(1, sizeof *export);
    if (export)
        export->options = message_unpack(&pb__export__descriptor, buffer_span(&packed));
    buffer_free(&packed);

    int descriptors[] = {out, copy_from}, r = export && export->options ? 0 : error_memory(err);
    const Pb__Folder *messages[] = {options->out, options->copy_from};
    for (size_t i = 0; i < COUNT_OF(descriptors); i++) {
        if (r == 0 && (i == 0 || messages[i]))
            r = folder_from_message(i ? &export->copy_from : &export->out, messages[i],
                                    descriptors[i], err);
        else if (descriptors[i] >= 0)
            close(descriptors[i]);
    }
    if (r < 0)
        export_free(export);
    else
        *made = export;
    return r;
}

void export_free(struct export *export) {
    if (!export)
        return;
    message_free(export->options);
    folder_free(&export->out);
    folder_free(&export->copy_from);
    free(export);
}

static int check_out(const struct folder *out, const struct folder *source, struct error *err) {
    bool taken = out->storage->is_same == source->storage->is_same &&
                 out->storage->is_same(out->descriptor, source->descriptor);
    struct buffer nothing = {0};
    taken |= folder_read(out, MANIFEST_NAME, 0, &nothing, NULL) == 0 ||
             folder_read(out, STOCK_METADATA, 0, &nothing, NULL) == 0;
    buffer_free(&nothing);
    return taken ? error_set(err, -EEXIST, "%s holds a checkpoint; export to a folder of its own",
                             out->path)
                 : 0;
}

/* Failures are ignored: the export is whole. */
static void discard(const struct folder *source, const struct catalogue *catalogue,
                    const struct folder *out) {
    source->storage->remove(source->descriptor, MANIFEST_NAME);
    for (size_t i = 0; i < catalogue->files.count; i++)
        source->storage->remove(source->descriptor, catalogue->files.at[i].name);
    const char *slash = strrchr(source->path, '/');
    if (slash)
        out->storage->remove_folder(out->descriptor, slash + 1);
}

int export_run(struct export *export, const struct folder *source,
               const struct catalogue *catalogue, uint64_t lock_wait_ms, struct error *err) {
    struct output output = {.export = export,
                            .source = source,
                            .catalogue = catalogue,
                            .id = {random_u64(), random_u64()},
                            .mode = export->options->out->file_mode & 0666};
    int r = check_out(&export->out, source, err);
    if (r == 0)
        r = commit_check_rename(&export->out, err);
    if (r == 0 && (r = output_plan(&output, err)) < 0)
        error_prefix(err, "%s", source->path);
    if (r == 0 && export->copy_from.storage)
        r = output_copy_extras(&output, err);
    if (r == 0)
        r = output_write(&output, err);
    if (r == 0 && export->cancelled)
        r = error_set(err, -ECANCELED, "the export was interrupted");
    if (r == 0)
        r = output_commit(&output, lock_wait_ms, err);
    if (r < 0)
        output_discard(&output);
    else if (export->options->discard_source && catalogue->kind == SOURCE_NATIVE)
        discard(source, catalogue, &export->out);
    output_free(&output);
    return r;
}
