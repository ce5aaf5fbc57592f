#include "common/source/torch_part.h"

#include "common/base/text.h"
#include "common/source/zip.h"

#define PART_MAX (256 * MIB)

/* torch.load() ignores the name of the archive's own folder, so the name is used to record what the
 * archive holds. */
#define OF_TENSOR "tensor/"
#define OF_VALUE "value/"

static int add_storages(const struct torch_file *file, const vec_u32 *storages,
                        struct zip_writer *zip, struct error *err) {
    struct intern keys = {0};
    struct buffer name = {0}, bytes = {0};
    int r = 0;
    for (size_t i = 0; r >= 0 && i < storages->count; i++) {
        struct span key = torch_storage_key(&file->pickle, storages->at[i]);
        struct record record = {0};
        if ((r = intern_add(&keys, key, NULL)) < 0)
            r = error_memory(err);
        if (r <= 0 || (r = torch_file_storage(file, key, &record, err)) < 0)
            continue;
        if (record.size + zip->out->count - zip->start > PART_MAX)
            r = error_set(err, -ENOTSUP,
                          "it is a pickled object with more than %s of tensors in it; load it with "
                          "PyTorch, and save a state_dict() of plain tensors",
                          show_size(PART_MAX).text);
        buffer_truncate(&name, 0);
        buffer_truncate(&bytes, 0);
        buffer_print(&name, "data/%.*s", (int)MIN(key.size, 200), (const char *)key.data);
        if (r >= 0 && (r = torch_file_read(file, record, &bytes, err)) == 0)
            zip_add(zip, buffer_text(&name), buffer_span(&bytes));
    }
    intern_free(&keys);
    buffer_free(&name);
    buffer_free(&bytes);
    return MIN(r, 0);
}

int torch_part_write(const struct torch_file *file, uint32_t object, struct buffer *out,
                     struct error *err) {
    const struct pickle *pickle = &file->pickle;
    struct span callee = pickle_name(pickle, pickle_item(pickle, object, 0));
    struct zip_writer zip = {.out = out, .start = out->count, .folder = OF_VALUE};
    if (pickle_get(pickle, object)->kind == OBJECT_CALL &&
        span_starts_with(callee, span_of("_rebuild_")))
        zip.folder = OF_TENSOR;
    struct buffer pickled = {0};
    vec_u32 storages = {0};
    int r = 0;
    if (!pickle_write(pickle, object, &pickled, &storages))
        r = error_set(err, -ENOTSUP, "it is nested too deeply; load it with PyTorch");
    /* The ids of storages differ between the two formats. */
    else if (file->is_legacy && storages.count)
        r = error_set(err, -ENOTSUP,
                      "it is more than plain tensors, in the format of PyTorch before 1.6; load it "
                      "with PyTorch, and save it again");
    if (r == 0) {
        zip_add(&zip, "data.pkl", buffer_span(&pickled));
        zip_add(&zip, "byteorder", span_of("little"));
        zip_add(&zip, "version", span_of("3\n"));
        r = add_storages(file, &storages, &zip, err);
    }
    zip_finish(&zip);
    if (r == 0 && (pickled.failed || out->failed))
        r = error_memory(err);
    buffer_free(&pickled);
    vec_free(&storages);
    return r;
}

bool torch_part_is_tensor(struct span archive) {
    return span_starts_with(span_from(archive, MIN(archive.size, ZIP_LOCAL_SIZE)),
                            span_of(OF_TENSOR));
}
