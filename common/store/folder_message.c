#include "common/store/folder_message.h"

#include "common/base/closer.h"
#include "common/base/message.h"
#include "common/base/text.h"
#include "common/store/posix.h"
#include "common/store/url.h"

struct span folder_message_file(const Pb__Folder *message) {
    struct span path = from_binary(message->path);
    const uint8_t *slash =
        message->is_file && path.size ? memrchr(path.data, '/', path.size) : NULL;
    return slash ? span_from(path, (size_t)(slash + 1 - path.data)) : (struct span){0};
}

int folder_message_copy_file(const Pb__Folder *message, char **out, struct error *err) {
    struct span file = folder_message_file(message);
    *out = file.size ? strndup((const char *)file.data, file.size) : NULL;
    return *out || !file.size ? 0 : error_memory(err);
}

int store_from_message(const Pb__Folder *message, int descriptor, struct store **out,
                       struct error *err) {
    if (descriptor < 0 || !message) {
        close_in_background(descriptor);
        return error_set(err, -EBADMSG, "a request came without its folder");
    }
    if (url_is_s3(from_binary(message->path)) && url_stores)
        return url_stores->open(descriptor, out, err);
    struct span path = from_binary(message->path), file = folder_message_file(message);
    path.size -= file.size ? file.size + 1 : 0;
    struct posix_options options = {message->file_mode & 0666, message->confined, NULL};
    struct store *store = posix_store_new(descriptor, show_text(path).text, options);
    if (!store)
        return error_memory(err);
    *out = store;
    return 0;
}

int store_to_message(const struct store *store, Pb__Folder *message) {
    *message = (Pb__Folder)PB__FOLDER__INIT;
    message->path = to_binary(span_of(store->path));
    if (url_is_s3(span_of(store->path)))
        return url_stores->descriptor(store);
    message->confined = posix_store_options(store).confined;
    message->file_mode = posix_store_options(store).file_mode;
    return posix_store_descriptor(store);
}
