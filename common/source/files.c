#include "common/source/files.h"

#include "common/base/hash.h"
#include "common/base/text.h"

struct checkpoint_id checkpoint_id_from(struct span contents) {
    struct hash hash = hash_of(contents);
    struct checkpoint_id id;
    memcpy(&id, hash.bytes, sizeof id);
    return id;
}

int source_prefix_error(const struct store *store, const char *name, struct error *err) {
    error_prefix(err, "%s/%s", store->path, show_text(span_of(name)).text);
    return error_code(err);
}

int source_read(struct store *store, const char *name, uint64_t most, struct buffer *out,
                struct object_status *status, struct error *err) {
    int r = store_read(store, name, most, out, status);
    if (r < 0)
        return error_system(err, r, "reading %s/%s", store->path, show_text(span_of(name)).text);
    if (!span_starts_with(buffer_span(out), span_of("version https://git-lfs")))
        return 0;
    error_format(err, -EBADMSG, 0,
                 "it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`");
    return source_prefix_error(store, name, err);
}

int source_read_whole(struct store *store, const char *name, uint64_t limit, struct buffer *out,
                      struct object_status *status, struct error *err) {
    struct object_status first = {0};
    int r = source_read(store, name, 0, out, &first, err);
    if (r < 0 || first.size <= limit)
        return r < 0 ? r : source_read(store, name, limit, out, status, err);
    error_format(err, -EBADMSG, 0,
                 "it has %s, over the limit of %s for such a file; check that it is the right one",
                 show_size(first.size).text, show_size(limit).text);
    return source_prefix_error(store, name, err);
}
