#include "client/lib/export_order.h"

#include "common/base/message.h"
#include "common/tensor/dtype.h"

/* They may be written with their last dot. */
static struct span levels_of(const char *text) {
    struct span levels = span_of(text);
    levels.size -= span_ends_with(levels, ".");
    return levels;
}

static bool add_lists(struct export_order *order, const struct dcp_export *options) {
    bool ok = true;
    for (size_t i = 0; ok && i < options->rename_count; i++)
        ok = blobs_add(&order->renames, levels_of(options->renames[i].from)) &&
             blobs_add(&order->renames, levels_of(options->renames[i].to));
    for (size_t i = 0; ok && i < options->index_count; i++)
        ok = blobs_add(&order->mapped, span_of(options->indexes[i].name)) &&
             vec_push(&order->indexes, options->indexes[i].index);
    order->renames_message = blobs_to_message(&order->renames);
    order->mapped_message = blobs_to_message(&order->mapped);
    order->message.renames = &order->renames_message;
    order->message.mapped = &order->mapped_message;
    order->message.indexes = order->indexes.at;
    order->message.n_indexes = order->indexes.count;
    return ok;
}

int export_order_make(struct export_order *order, const struct dcp_export *options, bool remote,
                      struct error *err) {
    *order =
        (struct export_order){PB__EXPORT__INIT, .out.descriptor = -1, .copy_from.descriptor = -1};
    if (options->size < sizeof *options ||
        options->flags & ~(DCP_KEEP_WRAPPERS | DCP_DISCARD_SOURCE))
        return error_set(err, -EINVAL, "zero an export's options, and set their size");
    if (options->dtype && !dtype_is_float((unsigned)options->dtype))
        return error_set(err, -EINVAL, "an export can only be cast to a floating-point dtype");
    if (!add_lists(order, options))
        return error_memory(err);
    Pb__Export *message = &order->message;
    message->key = to_binary(span_of(options->key ? options->key : ""));
    message->dtype = (uint32_t)options->dtype;
    message->max_file_size = options->max_file_size;
    message->keep_wrappers = (options->flags & DCP_KEEP_WRAPPERS) != 0;
    message->discard_source = (options->flags & DCP_DISCARD_SOURCE) != 0;

    int (*open)(struct open_folder *, const char *, bool, struct error *) =
        remote ? folder_name : folder_open;
    if (options->copy_from && open(&order->copy_from, options->copy_from, false, err) < 0) {
        error_prefix(err, "the folder to copy the config from");
        return error_code(err);
    }
    message->copy_from = options->copy_from ? &order->copy_from.message : NULL;
    message->out = &order->out.message;
    return open(&order->out, options->out, true, err);
}

void export_order_free(struct export_order *order) {
    folder_close(&order->out);
    folder_close(&order->copy_from);
    blobs_free(&order->renames);
    blobs_free(&order->mapped);
    vec_free(&order->indexes);
}
