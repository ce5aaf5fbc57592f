#include "client/lib/export_message.h"

#include "common/base/message.h"
#include "common/tensor/dtype.h"

/* A prefix of levels may be written with its final dot, which this removes. */
static struct span levels_of(const char *text) {
    struct span levels = span_of(text);
    levels.size -= span_ends_with(levels, ".");
    return levels;
}

static bool add_lists(struct export_message *export, const struct dcp_export *options) {
    bool ok = true;
    for (size_t i = 0; ok && i < options->rename_count; i++)
        ok = blobs_add(&export->renames, levels_of(options->renames[i].from)) &&
             blobs_add(&export->renames, levels_of(options->renames[i].to));
    for (size_t i = 0; ok && i < options->index_count; i++)
        ok = blobs_add(&export->mapped, span_of(options->indexes[i].name)) &&
             vec_push(&export->indexes, options->indexes[i].index);
    export->renames_message = blobs_to_message(&export->renames);
    export->mapped_message = blobs_to_message(&export->mapped);
    export->message.renames = &export->renames_message;
    export->message.mapped = &export->mapped_message;
    export->message.indexes = export->indexes.at;
    export->message.n_indexes = export->indexes.count;
    return ok;
}

int export_message_init(struct export_message *export, const struct dcp_export *options,
                        bool remote, struct error *err) {
    *export =
        (struct export_message){PB__EXPORT__INIT, .out.descriptor = -1, .copy_from.descriptor = -1};
    if (options->size < sizeof *options ||
        options->flags & ~(DCP_KEEP_WRAPPERS | DCP_DISCARD_SOURCE | DCP_ASSUME_COMPLETE))
        return error_set(err, -EINVAL, "zero an export's options, and set their size");
    if (options->dtype && !dtype_is_float((unsigned)options->dtype))
        return error_set(err, -EINVAL, "an export can only be cast to a floating-point dtype");
    if (!add_lists(export, options))
        return error_memory(err);
    Pb__Export *message = &export->message;
    message->key = to_binary(span_of(options->key ? options->key : ""));
    message->dtype = (uint32_t)options->dtype;
    message->max_file_size = options->max_file_size;
    message->keep_wrappers = (options->flags & DCP_KEEP_WRAPPERS) != 0;
    message->discard_source = (options->flags & DCP_DISCARD_SOURCE) != 0;
    message->assume_complete = (options->flags & DCP_ASSUME_COMPLETE) != 0;

    int (*open)(struct open_folder *, const char *, bool, struct error *) =
        remote ? folder_name : folder_open;
    if (options->copy_from && open(&export->copy_from, options->copy_from, false, err) < 0) {
        error_prefix(err, "the folder to copy the config from");
        return error_code(err);
    }
    message->copy_from = options->copy_from ? &export->copy_from.message : NULL;
    message->out = &export->out.message;
    return open(&export->out, options->out, true, err);
}

void export_message_free(struct export_message *export) {
    folder_close(&export->out);
    folder_close(&export->copy_from);
    blobs_free(&export->renames);
    blobs_free(&export->mapped);
    vec_free(&export->indexes);
}
