/* Copying a model's config and tokenizer files into an export. */
#include "common/export/output.h"

static bool is_extra(const char *name) {
    static const char *const endings[] = {".json",     ".txt", ".model", ".jinja",
                                          ".tiktoken", ".spm", ".py"};
    struct span text = span_of(name);
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (span_ends_with(text, endings[i]))
            return *name != '.' && !span_ends_with(text, ".index.json");
    return false;
}

static int copy(struct output *output, struct span name_with_nul, struct error *err) {
    const struct export *export = output->export;
    const char *name = (const char *)name_with_nul.data;
    struct file_name to =
        output_unfinished(output, output->files.count + blobs_count(&output->extras));
    struct buffer bytes = {0};
    int r = folder_read(&export->copy_from, name, UINT64_MAX, &bytes, NULL);
    if (r == -EISDIR)
        r = 0;
    else if (r < 0)
        error_format(err, r, 1, "reading %s/%s", export->copy_from.path,
                     show_text(span_of(name)).text);
    else if (!blobs_add(&output->extras, name_with_nul))
        r = error_memory(err);
    else if ((r = folder_write(&export->out, to.text, output->mode, buffer_span(&bytes))) < 0)
        error_format(err, r, 1, "writing %s/%s", export->out.path, show_text(span_of(name)).text);
    buffer_free(&bytes);
    return r;
}

int output_copy_extras(struct output *output, struct error *err) {
    const struct folder *from = &output->export->copy_from;
    struct blobs names = {0};
    int r = from->storage->list(from->descriptor, &names);
    if (r < 0)
        error_format(err, r, 1, "listing %s", from->path);
    for (size_t i = 0; r == 0 && i < blobs_count(&names); i++)
        if (is_extra((const char *)blobs_get(&names, i).data))
            r = copy(output, blobs_get(&names, i), err);
    blobs_free(&names);
    if (r == 0 && !blobs_count(&output->extras))
        r = error_set(
            err, -ENOENT,
            "%s has no config or tokenizer file to copy; give the folder with config.json",
            from->path);
    return r;
}
