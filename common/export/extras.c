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

static int copy(struct output *output, const char *name, struct error *err) {
    const struct export *export = output->export;
    struct file_name temporary =
        output_temporary_name(output, output->files.count + output->extras.count);
    struct upload_options options = {.name = name, .temporary_name = temporary.text};
    struct buffer bytes = {0};
    int r = store_read(export->copy_from, name, UINT64_MAX, &bytes, NULL);
    if (r == -EISDIR)
        r = 0;
    else if (r < 0)
        error_format(err, r, 1, "reading %s/%s", export->copy_from->path,
                     show_text(span_of(name)).text);
    else if (!vec_reserve(&output->extras, 1))
        r = error_memory(err);
    else if ((r = store_upload(export->out, &options, buffer_span(&bytes),
                               &output->extras.at[output->extras.count])) < 0)
        error_format(err, r, 1, "writing %s/%s", export->out->path, show_text(span_of(name)).text);
    else
        output->extras.count++;
    buffer_free(&bytes);
    return r;
}

int output_copy_extras(struct output *output, struct error *err) {
    struct store *from = output->export->copy_from;
    struct blobs names = {0};
    int r = list_folder(from, &names, err);
    for (size_t i = 0; r == 0 && i < blobs_count(&names); i++)
        if (is_extra(listed_name(&names, i)))
            r = copy(output, listed_name(&names, i), err);
    blobs_free(&names);
    if (r == 0 && !output->extras.count)
        r = error_set(
            err, -ENOENT,
            "%s has no config or tokenizer file to copy; give the folder with config.json",
            from->path);
    return r;
}
