#include "common/store/store.h"

#include <limits.h>

enum {
    /* By default, NFS caches a failed look-up for up to 60 s. */
    CACHED_MISS_MS = 75000,
    CACHED_MISS_POLL_MS = 100,
};

/* The state of one operation's retries. */
struct retry {
    struct store *store;
    size_t errors;
    bool listed; /* a listing has the name that was not found */
    unsigned waited_ms;
};

struct store *store_ref(struct store *store) {
    atomic_fetch_add(&store->references, 1);
    return store;
}

void store_unref(struct store *store) {
    if (store && atomic_fetch_sub(&store->references, 1) == 1)
        store->ops->free(store);
}

/* Waits and returns true if the result is an error that may be transient, as after a Lustre
 * eviction. */
static bool retry_error(struct retry *retry, int result) {
    static const unsigned pauses_ms[] = {10, 100, 500};
    bool is_transient = result == -EIO || result == -ESTALE || result == -ETIMEDOUT ||
                        result == -EAGAIN || result == -ESHUTDOWN;
    if (!is_transient || retry->errors == COUNT_OF(pauses_ms))
        return false;
    retry->store->ops->pause(retry->store, pauses_ms[retry->errors++]);
    return true;
}

/* Like retry_error(), but also retries a miss that a listing contradicts. If a miss cannot be
 * confirmed, it replaces *result by another error. */
static bool retry_look_up(struct retry *retry, const char *name, int *result) {
    if (*result != -ENOENT || !retry->store->ops->list)
        return retry_error(retry, *result);
    struct blobs names = {0};
    int r = store_list(retry->store, &names);
    bool listed = r == 0 && listing_has(&names, name);
    blobs_free(&names);
    if (r < 0 || (listed && retry->waited_ms >= CACHED_MISS_MS))
        *result = r < 0 ? r : -EIO;
    if (!listed || *result != -ENOENT)
        return false;
    /* The first retry does not wait, since the object may simply have been created after the
     * look-up. */
    if (retry->listed) {
        retry->store->ops->pause(retry->store, CACHED_MISS_POLL_MS);
        retry->waited_ms += CACHED_MISS_POLL_MS;
    }
    retry->listed = true;
    return true;
}

int store_open(struct store *store, const char *name, unsigned flags, struct object **out) {
    struct retry retry = {.store = store};
    int r;
    do
        r = store->ops->open(store, name, flags, out);
    while (retry_look_up(&retry, name, &r));
    return r;
}

int store_open_folder(struct store *store, const char *name, unsigned flags, struct store **out) {
    struct retry retry = {.store = store};
    int r;
    do
        r = store->ops->open_folder(store, name, flags, out);
    while (retry_look_up(&retry, name, &r));
    return r;
}

int store_list(struct store *store, struct blobs *names) {
    if (!store->ops->list)
        return -ENOTSUP;
    struct retry retry = {.store = store};
    int r;
    do {
        blobs_free(names);
        r = store->ops->list(store, names);
    } while (retry_error(&retry, r));
    return r;
}

int object_read(struct object *object, void *data, size_t size, uint64_t offset) {
    struct retry retry = {.store = object->store};
    int r;
    do
        r = object->store->ops->read(object, data, size, offset);
    while (retry_error(&retry, r));
    return r;
}

int store_read(struct store *store, const char *name, uint64_t most, struct buffer *out,
               struct object_status *status) {
    struct object *object = NULL;
    int r = store_open(store, name, READ_CURRENT, &object);
    if (r < 0)
        return r;
    if (status)
        *status = object->status;
    size_t size = MIN(object->status.size, most);
    uint8_t *data = buffer_extend(out, size);
    r = data ? object_read(object, data, size, 0) : -ENOMEM;
    object_close(object);
    return r;
}

int store_remove(struct store *store, const char *name, const char *guard) {
    struct retry retry = {.store = store};
    int r;
    do
        r = store->ops->remove(store, name, guard);
    while (retry_error(&retry, r));
    return r == -ENOENT ? 0 : r;
}

int store_create_mark(struct store *store, const char *name) {
    struct retry retry = {.store = store};
    int r;
    do
        r = store->ops->put_if_absent(store, name, (struct span){0});
    while (retry_error(&retry, r));
    return r;
}

int store_upload(struct store *store, const struct upload_options *options, struct span bytes,
                 struct upload **out) {
    struct upload *upload = NULL;
    int r = store->ops->create(store, options, &upload);
    if (r == 0)
        r = store->ops->write(upload, bytes, 0);
    if (r == 0)
        r = store->ops->seal(upload);
    if (r == 0) {
        *out = upload;
        return 0;
    }
    upload_release(upload);
    store_remove(store, options->temporary_name, NULL);
    return r;
}

void store_wait_for_tasks(struct store *store) {
    if (store->ops->wait_for_tasks)
        store->ops->wait_for_tasks(store);
}

bool store_is_same(struct store *store, struct store *other) {
    return store->ops == other->ops && store->ops->is_same && store->ops->is_same(store, other);
}

void object_close(struct object *object) {
    if (object)
        object->store->ops->close(object);
}

void upload_release(struct upload *upload) {
    if (upload)
        upload->store->ops->release(upload);
}

bool listing_has(const struct blobs *names, const char *name) {
    for (size_t i = 0; i < blobs_count(names); i++)
        if (strcmp(listed_name(names, i), name) == 0)
            return true;
    return false;
}

bool listing_add(struct blobs *names, const char *name) {
    return blobs_add(names, (struct span){(const uint8_t *)name, strlen(name) + 1});
}

bool is_plain_name(struct span name) {
    return name.size > 0 && name.size <= NAME_MAX && name.data[0] != '.' &&
           !memchr(name.data, '/', name.size) && !memchr(name.data, '\0', name.size);
}
