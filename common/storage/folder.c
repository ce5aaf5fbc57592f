#include "common/storage/folder.h"

#include <unistd.h>

#include "common/base/text.h"
#include "proto/message.h"

struct span folder_message_file(const Pb__Folder *message) {
    struct span path = from_binary(message->path);
    const uint8_t *slash =
        message->is_file && path.size ? memrchr(path.data, '/', path.size) : NULL;
    return slash ? span_from(path, (size_t)(slash + 1 - path.data)) : (struct span){0};
}

static int fill(struct folder *folder, const struct storage *storage, int descriptor,
                const char *path, struct span file, struct error *err) {
    *folder = (struct folder){storage, descriptor, strdup(path),
                              file.size ? strndup((const char *)file.data, file.size) : NULL};
    if (folder->path && (folder->file || !file.size))
        return 0;
    folder_free(folder);
    return error_memory(err);
}

int folder_from_message(struct folder *folder, const Pb__Folder *message, int descriptor,
                        struct error *err) {
    if (descriptor < 0 || !message) {
        if (descriptor >= 0)
            close(descriptor);
        return error_set(err, -EBADMSG, "a request came without its folder");
    }
    struct span path = from_binary(message->path), file = folder_message_file(message);
    path.size -= file.size ? file.size + 1 : 0;
    return fill(folder, message->confined ? &storage_confined : &storage_posix, descriptor,
                show_text(path).text, file, err);
}

int folder_duplicate(struct folder *copy, const struct folder *folder, struct error *err) {
    int descriptor =
        folder->storage->duplicate ? folder->storage->duplicate(folder->descriptor) : -ENOTSUP;
    if (descriptor < 0)
        return error_system(err, descriptor, "opening %s", folder->path);
    return fill(copy, folder->storage, descriptor, folder->path,
                span_of(folder->file ? folder->file : ""), err);
}

void folder_free(struct folder *folder) {
    if (folder->storage)
        folder->storage->close(folder->descriptor);
    free((char *)folder->path);
    free((char *)folder->file);
    *folder = (struct folder){0};
}
