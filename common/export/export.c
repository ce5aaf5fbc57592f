#include "common/export/export.h"

#include "common/base/closer.h"
#include "common/base/machine.h"
#include "common/base/message.h"
#include "common/export/output.h"
#include "common/format/manifest.h"
#include "common/repo/checkpoint.h"
#include "common/source/torch_dcp.h"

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
            r = store_from_message(messages[i], descriptors[i],
                                   i ? &export->copy_from : &export->out, err);
        else
            close_in_background(descriptors[i]);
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
    store_unref(export->out);
    store_unref(export->copy_from);
    free(export);
}

static int check_out(struct store *out, struct store *source, struct error *err) {
    struct blobs names = {0};
    int r = list_folder(out, &names, err);
    if (r == 0 && (store_is_same(out, source) || listing_has(&names, MANIFEST_NAME) ||
                   listing_has(&names, TORCH_DCP_METADATA)))
        r = error_set(err, -EEXIST, "%s holds a checkpoint; export to a folder of its own",
                      out->path);
    blobs_free(&names);
    return r;
}

static int check_shapes_known(const struct output *output, struct error *err) {
    if (!output->checkpoint_index->shapes_inferred || output->export->options->assume_complete)
        return 0;
    return error_set(err, -ENODATA,
                     "%s holds shards of PyTorch's HuggingFaceStorageWriter, which do not show "
                     "whether the last ranks' files are missing; load them into the model, which "
                     "checks their shapes, or make sure that all files are there and give "
                     "assume_complete=True (dcpctl: --assume-complete)",
                     output->source->path);
}

/* Removes the source checkpoint. Failures are ignored, since the export is complete. */
static void discard(struct store *source, const struct checkpoint_index *checkpoint_index,
                    struct store *out) {
    struct error ignored;
    checkpoint_retire((struct cleanup){.store = source, .format = &checkpoint_format},
                      checkpoint_index->id, false, &ignored);
    const char *slash = strrchr(source->path, '/');
    if (slash)
        out->ops->remove_folder(out, slash + 1);
}

static int write_and_commit(struct output *output, struct error *err) {
    int r = output_begin(output, err);
    if (r == 0)
        r = output_copy_extras(output, err);
    if (r == 0)
        r = output_write(output, err);
    if (r == 0 && output->export->cancelled)
        r = error_set(err, -ECANCELED, "the export was interrupted");
    if (r == 0)
        r = output_commit(output, err);
    if (r < 0)
        output_discard(output);
    else
        output_release(output);
    return r;
}

int export_run(struct export *export, struct store *source,
               const struct checkpoint_index *checkpoint_index, struct error *err) {
    struct output output = {.export = export,
                            .source = source,
                            .checkpoint_index = checkpoint_index,
                            .tag = {random_u64(), random_u64()}};
    int r = check_out(export->out, source, err);
    if (r == 0)
        r = check_shapes_known(&output, err);
    if (r == 0)
        r = commit_check_store(export->out, err);
    if (r == 0 &&
        ((r = output_plan(&output, err)) < 0 || (r = output_check_ranks_agree(&output, err)) < 0))
        error_prefix(err, "%s", source->path);
    /* keep_wrappers stands in for PyTorch's HuggingFaceStorageWriter, which writes only tensors and
     * no config. */
    if (r == 0 && !export->options->keep_wrappers)
        r = output_fit_model(&output, err);
    if (r == 0)
        r = write_and_commit(&output, err);
    if (r == 0 && export->options->discard_source && checkpoint_index->kind == SOURCE_NATIVE)
        discard(source, checkpoint_index, export->out);
    output_free(&output);
    return r;
}
