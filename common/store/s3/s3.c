#include "common/store/s3/s3.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/store/s3/internal.h"
#include "common/store/s3/settings.h"
#include "common/store/s3/xml.h"
#include "common/store/url.h"

/* Opening an object reads up to this much of it, which saves a request for a small object. */
#define PREFETCH_SIZE (64 * KIB)

enum {
    /* A connection carries about 90 MB/s. */
    TRANSFERS = 64,
    /* Some services allow one write a second to a key. */
    TOUCH_MS = 900,
    /* On a service that ignores conditions, a writer waits this long for a rival's write to arrive.
     */
    RIVAL_WRITE_WAIT_MS = 1000,
};

struct s3_object {
    struct object object;
    struct s3_key key;
    struct s3_response open_response;
};

static const struct store_ops s3_ops;

static struct s3_session *session_of(const struct store *store) {
    return s3_of(store)->session;
}

struct s3_key s3_key_of(const struct store *store, const char *name) {
    struct s3_key key;
    snprintf(key.text, sizeof key.text, "%s%s", s3_of(store)->prefix, name);
    return key;
}

static int get_range(struct s3_session *session, struct s3_request request, uint64_t offset,
                     size_t size, struct s3_response *response) {
    char range[64];
    snprintf(range, sizeof range, "bytes=%" PRIu64 "-%" PRIu64, offset, offset + size - 1);
    request.operation = "GetObject";
    request.method = "GET";
    request.headers[1].name = "Range";
    request.headers[1].value = range;
    return s3_send(session, &request, response);
}

static int s3_open(struct store *store, const char *name, unsigned flags, struct object **out) {
    struct s3_object *object = calloc(1, sizeof *object);
    if (!object)
        return -ENOMEM;
    object->key = s3_key_of(store, name);
    struct s3_response *open_response = &object->open_response;
    int r = flags & (READ_BULK | READ_TO_KEEP | READ_TO_REMOVE)
                ? -ENODATA
                : get_range(session_of(store), (struct s3_request){.key = object->key.text}, 0,
                            PREFETCH_SIZE, open_response);
    /* An empty object has no range. */
    if (r == -ENODATA) {
        buffer_free(&open_response->body);
        r = s3_head(session_of(store), object->key.text, open_response);
    }
    if (r < 0) {
        buffer_free(&open_response->body);
        free(object);
        return r;
    }
    object->object =
        (struct object){store_ref(store), {open_response->size, open_response->modified_ns}};
    *out = &object->object;
    return 0;
}

static int s3_read(struct object *object, void *data, size_t size, uint64_t offset) {
    const struct s3_object *own = CONTAINER_OF(object, struct s3_object, object);
    if (offset > object->status.size || size > object->status.size - offset)
        return -ENODATA;
    if (!size || offset + size <= own->open_response.body.count) {
        if (size)
            memcpy(data, own->open_response.body.at + offset, size);
        return 0;
    }
    struct s3_request request = {
        .key = own->key.text,
        .headers = {{"If-Match", *own->open_response.etag ? own->open_response.etag : NULL}},
        .into = data,
        .expected = size};
    struct s3_response response;
    int r = get_range(session_of(object->store), request, offset, size, &response);
    buffer_free(&response.body);
    /* The object was replaced or removed after it was opened, which must not count as damage. */
    return r == -EEXIST || r == -ENOENT ? -ESTALE : r;
}

static void s3_close(struct object *object) {
    struct s3_object *own = CONTAINER_OF(object, struct s3_object, object);
    buffer_free(&own->open_response.body);
    store_unref(object->store);
    free(own);
}

/* Appends the keys of one page, without their first `skipped` bytes or a folder's final slash. */
static bool add_names(struct span page, const char *element, const char *inner, size_t skipped,
                      struct blobs *names) {
    struct blobs keys = {0};
    bool ok = xml_find_all(page, element, inner, &keys);
    for (size_t i = 0; ok && i < blobs_count(&keys); i++) {
        char *key = (char *)listed_name(&keys, i);
        size_t size = strlen(key);
        if (strcmp(inner, "Prefix") == 0 && size)
            key[--size] = '\0';
        ok = size <= skipped || listing_add(names, key + skipped);
    }
    blobs_free(&keys);
    return ok;
}

/* Appends names relative to the store's prefix: with `deep` all the keys under `within`, and
 * otherwise only one level. */
static int list_keys(struct store *store, const char *within, bool deep, struct blobs *names) {
    size_t skipped = strlen(s3_of(store)->prefix);
    char token[4096] = "", truncated[8];
    int r;
    do {
        struct buffer query = {0};
        struct s3_response page = {0};
        buffer_print(&query, "%s", *token ? "continuation-token=" : "");
        s3_encode(&query, token, false);
        buffer_print(&query, "%s%slist-type=2&prefix=", *token ? "&" : "",
                     deep ? "" : "delimiter=%2F&");
        s3_encode(&query, s3_key_of(store, within).text, false);
        r = query.failed ? -ENOMEM
                         : s3_send(session_of(store),
                                   &(struct s3_request){"ListObjectsV2", "GET",
                                                        .query = buffer_text(&query)},
                                   &page);
        struct span document = buffer_span(&page.body);
        xml_find(document, "NextContinuationToken", token, sizeof token);
        xml_find(document, "IsTruncated", truncated, sizeof truncated);
        /* An incomplete listing must be an error, since a missing name counts as proof that the
         * object is gone. */
        bool last = strcmp(truncated, "false") == 0;
        if (r == -ENOENT ||
            (r == 0 &&
             ((!last && !*token) || !add_names(document, "Contents", "Key", skipped, names) ||
              !add_names(document, "CommonPrefixes", "Prefix", skipped, names))))
            r = error_explain(-EPROTO, "the answer is no listing of S3's; check AWS_ENDPOINT_URL");
        if (last)
            *token = '\0';
        buffer_free(&page.body);
        buffer_free(&query);
    } while (r == 0 && *token);
    return r;
}

static int s3_list(struct store *store, struct blobs *names) {
    return list_keys(store, "", false, names);
}

static void s3_pause(struct store *store, unsigned ms) {
    (void)store;
    s3_wait(ms);
}

struct background_task {
    struct store *store;
    void (*run)(void *argument);
    void *argument;
};

static void *run_task(void *argument) {
    struct background_task *task = argument;
    struct s3_store *s3 = s3_of(task->store);
    task->run(task->argument);
    pthread_mutex_lock(&s3->mutex);
    if (--s3->running_tasks == 0)
        pthread_cond_broadcast(&s3->tasks_ended);
    pthread_mutex_unlock(&s3->mutex);
    store_unref(task->store);
    free(task);
    return NULL;
}

void s3_start_task(struct store *store, void (*run)(void *argument), void *argument) {
    struct background_task *task = malloc(sizeof *task);
    if (!task) {
        run(argument);
        return;
    }
    *task = (struct background_task){store_ref(store), run, argument};
    pthread_mutex_lock(&s3_of(store)->mutex);
    s3_of(store)->running_tasks++;
    pthread_mutex_unlock(&s3_of(store)->mutex);
    s3_run_in_thread(run_task, task);
}

static void s3_wait_for_tasks(struct store *store) {
    struct s3_store *s3 = s3_of(store);
    pthread_mutex_lock(&s3->mutex);
    while (s3->running_tasks)
        pthread_cond_wait(&s3->tasks_ended, &s3->mutex);
    pthread_mutex_unlock(&s3->mutex);
}

static void s3_free(struct store *store) {
    if (s3_of(store)->descriptor >= 0)
        close(s3_of(store)->descriptor);
    s3_session_unref(session_of(store));
    free(store->path);
    free(s3_of(store));
}

static int s3_probe(struct store *store, const char *name, const char *other_name) {
    (void)store;
    (void)name;
    (void)other_name;
    return 0;
}

static int put(struct store *store, const char *name, struct span bytes, struct s3_token token,
               bool only_if_absent) {
    return s3_command(
        session_of(store),
        &(struct s3_request){"PutObject", "PUT", s3_key_of(store, name).text,
                             .headers = {{S3_TOKEN_HEADER, token.text},
                                         {"If-None-Match", only_if_absent ? "*" : NULL}},
                             .body = bytes});
}

/* Fails with -EEXIST unless the object is the one that was written with this token. */
static int check_token(struct store *store, const char *name, struct s3_token token) {
    struct s3_response found;
    int r = s3_head(session_of(store), s3_key_of(store, name).text, &found);
    return r == -ENOENT || (r == 0 && strcmp(found.token.text, token.text) != 0) ? -EEXIST : r;
}

static int s3_put_if_absent(struct store *store, const char *name, struct span bytes) {
    struct s3_service_state *service = s3_session_service_state(session_of(store));
    struct s3_token token = s3_token_new();
    struct s3_response found;
    int r = service->conditions == CONDITIONS_HONOURED
                ? -ENOENT
                : s3_head(session_of(store), s3_key_of(store, name).text, &found);
    if (r != -ENOENT)
        return r < 0 ? r : -EEXIST;
    r = put(store, name, bytes, token, service->conditions != CONDITIONS_IGNORED);
    if (r == -ENOTSUP) {
        service->conditions = CONDITIONS_IGNORED;
        r = put(store, name, bytes, token, false);
    }
    /* A service that honours the condition refuses the same write again. */
    if (r == 0 && service->conditions == CONDITIONS_UNKNOWN) {
        int again = put(store, name, bytes, token, true);
        if (again == 0 || again == -EEXIST)
            service->conditions = again ? CONDITIONS_HONOURED : CONDITIONS_IGNORED;
    }
    if (r == 0 && service->conditions == CONDITIONS_HONOURED)
        return 0;
    if (r == 0)
        s3_pause(store, RIVAL_WRITE_WAIT_MS);
    /* Without conditions, the last of several writers wins. With them, -EEXIST may come from a
     * retry of this same write after a lost reply. The token decides both cases. */
    return r == 0 || r == -EEXIST ? check_token(store, name, token) : r;
}

bool s3_honours_conditions(const struct store *store) {
    return s3_session_service_state(session_of(store))->conditions == CONDITIONS_HONOURED;
}

static int s3_copy(struct store *store, const char *from, const char *to) {
    return s3_copy_object(store, from, to, true);
}

static int s3_touch(struct store *store, const char *name) {
    struct s3_response found;
    if (s3_now_ms() - s3_of(store)->touched_ms < TOUCH_MS)
        return 0;
    s3_of(store)->touched_ms = s3_now_ms();
    int r = s3_head(session_of(store), s3_key_of(store, name).text, &found);
    return r < 0        ? r
           : found.size ? -ENOTSUP
                        : put(store, name, (struct span){0}, s3_token_new(), false);
}

static int s3_create_guard(struct store *store, const char *name) {
    return put(store, name, (struct span){0}, s3_token_new(), false);
}

/* With a guard, the delete is conditional on the ETag that the object had while the guard still
 * existed, so a delayed delete cannot remove a newer object of that name. */
static int s3_remove(struct store *store, const char *name, const char *guard) {
    struct s3_key key = s3_key_of(store, name), guard_key = s3_key_of(store, guard ? guard : "");
    struct s3_response found;
    struct s3_request request = {"DeleteObject", "DELETE", .key = key.text};
    int r = guard ? s3_head(session_of(store), key.text, &found) : s3_abort(store, name);
    if (r < 0)
        return r;
    if (guard) {
        request.only_while = guard_key.text;
        request.headers[0].name = "If-Match";
        request.headers[0].value = found.etag;
    }
    r = s3_command(session_of(store), &request);
    request.headers[0].value = NULL;
    if (r == -ENOTSUP && guard)
        r = s3_command(session_of(store), &request);
    return r == -EEXIST ? -ENOENT : r;
}

static int s3_sync(struct store *store, unsigned parents) {
    (void)store;
    (void)parents;
    return 0;
}

/* Takes the session's reference. `prefix` and `name` may be empty. */
static int store_new(struct s3_session *session, const char *prefix, const char *name,
                     struct store **out) {
    size_t size = strlen(prefix) + strlen(name) + sizeof "/";
    struct s3_store *s3 = calloc(1, sizeof *s3 + size);
    struct buffer url = {0};
    if (s3) {
        snprintf(s3->prefix, size, "%s%s%s", prefix, name, *name ? "/" : "");
        buffer_print(&url, S3_SCHEME "%s/%s", s3_session_bucket(session), s3->prefix);
    }
    char *path =
        s3 && !url.failed ? strdup(show_text((struct span){url.at, url.count - 1}).text) : NULL;
    buffer_free(&url);
    if (!path) {
        s3_session_unref(session);
        free(s3);
        return -ENOMEM;
    }
    s3->store = (struct store){&s3_ops, 1, path, TRANSFERS};
    s3->session = session;
    s3->descriptor = -1;
    pthread_mutex_init(&s3->mutex, NULL);
    pthread_cond_init(&s3->tasks_ended, NULL);
    *out = &s3->store;
    return 0;
}

/* A folder is only a key prefix, so every folder exists. */
static int s3_open_folder(struct store *store, const char *name, unsigned flags,
                          struct store **out) {
    (void)flags;
    return store_new(s3_session_ref(session_of(store)), s3_of(store)->prefix, name, out);
}

static int s3_remove_folder(struct store *store, const char *name) {
    (void)store;
    (void)name;
    return 0;
}

/* Copies all objects before it removes any. A manifest's key sorts before those of its shards, so
 * copying backwards and removing forwards never leaves a manifest without its shards. */
static int s3_rename_folder(struct store *store, const char *from, const char *to) {
    struct blobs taken = {0}, names = {0};
    struct s3_key within, target;
    snprintf(within.text, sizeof within.text, "%s/", to);
    int r = list_keys(store, within.text, true, &taken);
    snprintf(within.text, sizeof within.text, "%s/", from);
    if (r == 0)
        r = blobs_count(&taken) ? -EEXIST : list_keys(store, within.text, true, &names);
    for (size_t i = blobs_count(&names); r == 0 && i--;) {
        snprintf(target.text, sizeof target.text, "%s%s", to,
                 listed_name(&names, i) + strlen(from));
        r = s3_copy_object(store, listed_name(&names, i), target.text, false);
    }
    struct store *folder = NULL;
    if (r == 0)
        r = s3_open_folder(store, from, 0, &folder);
    for (size_t i = 0; r == 0 && i < blobs_count(&names); i++)
        r = store_remove(folder, listed_name(&names, i) + strlen(within.text), NULL);
    store_unref(folder);
    blobs_free(&taken);
    blobs_free(&names);
    return r;
}

static bool s3_is_same(struct store *store, struct store *other) {
    return strcmp(s3_session_bucket(session_of(store)), s3_session_bucket(session_of(other))) ==
               0 &&
           strcmp(s3_of(store)->prefix, s3_of(other)->prefix) == 0;
}

static const struct store_ops s3_ops = {
    .open = s3_open,
    .read = s3_read,
    .close = s3_close,
    .list = s3_list,
    .pause = s3_pause,
    .start_task = s3_start_task,
    .wait_for_tasks = s3_wait_for_tasks,
    .free = s3_free,
    .create = s3_create,
    .create_copy = s3_create_copy,
    .part_size = s3_part_size,
    .write = s3_write,
    .seal = s3_seal,
    .finish = s3_finish,
    .release = s3_release,
    .probe = s3_probe,
    .put_if_absent = s3_put_if_absent,
    .copy = s3_copy,
    .touch = s3_touch,
    .create_guard = s3_create_guard,
    .remove = s3_remove,
    .sync = s3_sync,
    .open_folder = s3_open_folder,
    .remove_folder = s3_remove_folder,
    .rename_folder = s3_rename_folder,
    .is_same = s3_is_same,
};

static int open_url(int descriptor, struct store **out, struct error *err) {
    struct buffer content = {0};
    int r = url_read_descriptor(descriptor, &content, err);
    if (r == 0 && content.at) {
        const char *url = (const char *)content.at, *bucket = url + strlen(S3_SCHEME);
        size_t size = strcspn(bucket, "/");
        struct s3_session *session =
            s3_session_get((struct span){(const uint8_t *)bucket, size},
                           span_from(buffer_span(&content), strlen(url) + 1));
        if (!session || store_new(session, "", bucket + size + (bucket[size] == '/'), out) < 0)
            r = error_memory(err);
    }
    buffer_free(&content);
    if (r == 0)
        s3_of(*out)->descriptor = descriptor;
    else
        close(descriptor);
    return r;
}

static int descriptor_of(const struct store *store) {
    return s3_of(store)->descriptor;
}

void s3_start(int argc, char **argv) {
    static const struct url_stores stores = {open_url, descriptor_of};
    aws_settings_run_child(argc, argv);
    url_stores = &stores;
}
