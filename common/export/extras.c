/* Copying a model's config and tokenizer files into an export. */
#include "common/export/output.h"
#include "common/source/huggingface.h"

static bool is_extra(const char *name) {
    static const char *const endings[] = {".json",     ".txt", ".model", ".jinja",
                                          ".tiktoken", ".spm", ".py"};
    struct span text = span_of(name);
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (span_ends_with(text, endings[i]))
            return *name != '.' && !span_ends_with(text, ".index.json");
    return false;
}

static int add_extra(struct output *output, const char *name, struct span bytes,
                     struct error *err) {
    struct store *out = output->export->out;
    struct file_name temporary =
        output_temporary_name(output, output->files.count + output->extras.count);
    struct upload_options options = {.name = name, .temporary_name = temporary.text};
    if (!vec_reserve(&output->extras, 1))
        return error_memory(err);
    int r = store_upload(out, &options, bytes, &output->extras.at[output->extras.count]);
    if (r < 0)
        return error_system(err, r, "writing %s/%s", out->path, show_text(span_of(name)).text);
    output->extras.count++;
    return 0;
}

static int copy(struct output *output, const char *name, struct error *err) {
    struct store *from = output->export->copy_from;
    struct buffer bytes = {0};
    int r = store_read(from, name, UINT64_MAX, &bytes, NULL);
    if (r == -EISDIR)
        r = 0;
    else if (r < 0)
        error_format(err, r, 1, "reading %s/%s", from->path, show_text(span_of(name)).text);
    else
        r = add_extra(output, name, buffer_span(&bytes), err);
    buffer_free(&bytes);
    return r;
}

static int copy_all(struct output *output, struct error *err) {
    struct store *from = output->export->copy_from;
    struct blobs names = {0};
    int r = list_folder(from, &names, err);
    for (size_t i = 0; r == 0 && i < blobs_count(&names); i++)
        if (is_extra(listed_name(&names, i)) && strcmp(listed_name(&names, i), HF_CONFIG) != 0)
            r = copy(output, listed_name(&names, i), err);
    if (r == 0 && !output->extras.count && !listing_has(&names, HF_CONFIG))
        r = error_set(
            err, -ENOENT,
            "%s has no config or tokenizer file to copy; give the folder with config.json",
            from->path);
    blobs_free(&names);
    return r;
}

int output_copy_extras(struct output *output, struct error *err) {
    int r = output->export->copy_from ? copy_all(output, err) : 0;
    return r < 0 || !output->config.count
               ? r
               : add_extra(output, HF_CONFIG, buffer_span(&output->config), err);
}
