#include "tests/unit/simulated_s3.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/store/s3/request.h"
#include "common/store/s3/s3.h"
#include "common/store/url.h"
#include "tests/unit/shared_fs.h"
#include "tests/unit/support.h"

/* An object, or an upload of one part. */
struct entry {
    char key[200];
    uint64_t upload, modified_ms; /* the first is 0 for an object */
    struct s3_token token;
    struct buffer content;
};

static struct {
    char url[32];
    bool honours_conditions;
    bool is_watching; /* requests then take no time and have no faults */
    uint64_t serial;
    VEC(struct entry *) entries;
} service;

void simulated_s3_begin(bool honours_conditions) {
    /* Each bucket gets a new name, since the store remembers which conditions a bucket honours. */
    snprintf(service.url, sizeof service.url, "s3://simulated-%" PRIu64, ++service.serial);
    service.honours_conditions = honours_conditions;
    s3_start(0, NULL);
}

static void drop(struct entry *entry) {
    for (size_t i = 0; entry && i < service.entries.count; i++)
        if (service.entries.at[i] == entry) {
            service.entries.at[i] = service.entries.at[--service.entries.count];
            buffer_free(&entry->content);
            free(entry);
            return;
        }
}

void simulated_s3_end(void) {
    while (service.entries.count)
        drop(service.entries.at[0]);
    vec_free(&service.entries);
}

struct store *simulated_s3_open(void) {
    struct store *store = NULL;
    MUST(url_stores->open(url_create_descriptor(service.url, &err), &store, &err));
    return store;
}

static struct entry *find(const char *key, uint64_t upload) {
    for (size_t i = 0; i < service.entries.count; i++)
        if (service.entries.at[i]->upload == upload && strcmp(service.entries.at[i]->key, key) == 0)
            return service.entries.at[i];
    return NULL;
}

static struct entry *put(const char *key, uint64_t upload, const char *token, struct span content) {
    struct entry *entry = calloc(1, sizeof *entry);
    if (!entry)
        abort();
    snprintf(entry->key, sizeof entry->key, "%s", key);
    snprintf(entry->token.text, sizeof entry->token.text, "%s", token ? token : "");
    buffer_add(&entry->content, content.data, content.size);
    entry->upload = upload;
    entry->modified_ms = shared_fs.now_ms;
    drop(find(key, upload));
    if (!vec_push(&service.entries, entry))
        abort();
    return entry;
}

static const char *header(const struct s3_request *request, const char *name) {
    for (size_t i = 0; i < COUNT_OF(request->headers); i++)
        if (request->headers[i].value && strcmp(request->headers[i].name, name) == 0)
            return request->headers[i].value;
    return NULL;
}

/* As at AWS, equal contents have equal tags, and times are whole seconds. */
static void describe(const struct entry *entry, struct s3_response *response) {
    snprintf(response->etag, sizeof response->etag, "%" PRIx64,
             hash_short(buffer_span(&entry->content)));
    response->size = entry->content.count;
    response->token = entry->token;
    response->modified_ns =
        entry->modified_ms / 1000 * 1000000000 + strtoull(entry->token.text, NULL, 16) % 1000000000;
}

static bool conditions_hold(const struct s3_request *request, const struct entry *object) {
    const char *wanted = shared_fs.removed == NO_GUARDS ? NULL : header(request, "If-Match");
    struct s3_response found;
    if (!object || !service.honours_conditions)
        return true;
    describe(object, &found);
    return !header(request, "If-None-Match") && (!wanted || strcmp(wanted, found.etag) == 0);
}

/* The before_change hook reads what is about to appear under a name of its own. */
static void tell_watcher(const char *key, const struct entry *appearing) {
    const char *slash = strchr(key, '/');
    if (!slash)
        return;
    char name[200], preview[256];
    snprintf(name, sizeof name, "%.*s", (int)(slash - key), key);
    snprintf(preview, sizeof preview, "%s/preview", name);
    service.is_watching = true;
    struct store *root = simulated_s3_open(), *folder = NULL;
    MUST(store_open_folder(root, name, 0, &folder));
    if (appearing)
        put(preview, 0, NULL, buffer_span(&appearing->content));
    shared_fs.before_change(folder, appearing ? "preview" : slash + 1,
                            appearing ? slash + 1 : NULL);
    drop(find(preview, 0));
    store_unref(folder);
    store_unref(root);
    service.is_watching = false;
}

static void list(const struct s3_request *request, struct buffer *page) {
    const char *prefix = strstr(request->query, "prefix=") + strlen("prefix=");
    struct intern folders = {0};
    buffer_print(page, "<List><IsTruncated>false</IsTruncated>");
    for (size_t i = 0; i < service.entries.count; i++) {
        const char *key = service.entries.at[i]->key;
        if (service.entries.at[i]->upload || strncmp(key, prefix, strlen(prefix)) != 0)
            continue;
        const char *slash = strchr(key + strlen(prefix), '/');
        struct span folder = {(const uint8_t *)key, slash ? (size_t)(slash - key) : 0};
        if (!slash || !strstr(request->query, "delimiter"))
            buffer_print(page, "<Contents><Key>%s</Key></Contents>", key);
        else if (intern_find(&folders, folder) == NO_INDEX &&
                 intern_add(&folders, folder, NULL) >= 0)
            buffer_print(page, "<CommonPrefixes><Prefix>%.*s/</Prefix></CommonPrefixes>",
                         (int)folder.size, key);
    }
    buffer_print(page, "</List>");
    intern_free(&folders);
}

static bool is(const struct s3_request *request, const char *operation) {
    return strcmp(request->operation, operation) == 0;
}

static int serve_upload(const struct s3_request *request, uint64_t id,
                        struct s3_response *response) {
    struct entry *upload = find(request->key, id);
    if (!upload)
        return -ENOENT;
    if (is(request, "UploadPart") || is(request, "UploadPartCopy")) {
        const char *source = header(request, "x-amz-copy-source");
        const struct entry *original = source ? find(strchr(source + 1, '/') + 1, 0) : NULL;
        if (source && !original)
            return -ENOENT;
        describe(put(upload->key, id, upload->token.text,
                     original ? buffer_span(&original->content) : request->body),
                 response);
        return 0;
    }
    if (is(request, "CompleteMultipartUpload")) {
        if (!conditions_hold(request, find(request->key, 0)))
            return -EEXIST;
        tell_watcher(request->key, upload);
        put(upload->key, 0, upload->token.text, buffer_span(&upload->content));
    } else if (shared_fs.removed == NO_CANCELLING) {
        return 0;
    }
    drop(upload);
    return 0;
}

static int serve(const struct s3_request *request, struct s3_response *response) {
    const char *id = request->query ? strstr(request->query, "uploadId=") : NULL;
    const char *token = header(request, S3_TOKEN_HEADER);
    if (id)
        return serve_upload(request, strtoull(id + strlen("uploadId="), NULL, 10), response);
    if (request->query && !request->key) {
        list(request, &response->body);
        return 0;
    }
    if (is(request, "CreateMultipartUpload")) {
        put(request->key, ++service.serial, token, (struct span){0});
        buffer_print(&response->body, "<Result><UploadId>%" PRIu64 "</UploadId></Result>",
                     service.serial);
        return 0;
    }
    struct entry *object = find(request->key, 0);
    if (!conditions_hold(request, object))
        return -EEXIST;
    if (is(request, "PutObject")) {
        put(request->key, 0, token, request->body);
    } else if (is(request, "DeleteObject")) {
        if (object)
            tell_watcher(request->key, NULL);
        drop(object);
    } else if (!object || (header(request, "Range") && !object->content.count)) {
        return object ? -ENODATA : -ENOENT;
    } else {
        /* Every object here is small enough to be read as it is opened. */
        ck_assert(!request->into);
        describe(object, response);
        if (is(request, "GetObject"))
            buffer_add(&response->body, object->content.at, object->content.count);
    }
    return 0;
}

static bool decides_a_race(const struct s3_request *request) {
    return request->key && span_ends_with(span_of(request->key), "/manifest.dcpd") &&
           (is(request, "DeleteObject") || is(request, "CompleteMultipartUpload"));
}

int s3_send(struct s3_session *session, const struct s3_request *request,
            struct s3_response *response) {
    *response = (struct s3_response){0};
    if (service.is_watching)
        return serve(request, response);
    /* The deadline may pass at any try. */
    do {
        struct s3_response condition;
        int r = request->only_while && shared_fs.removed != NO_GUARDS
                    ? s3_head(session, request->only_while, &condition)
                    : 0;
        if (r < 0)
            return r;
        enum fate fate = next_fate(decides_a_race(request));
        r = fate == FAILS ? 0 : serve(request, response);
        if (fate == WORKS)
            return r;
        buffer_free(&response->body);
    } while (!shared_fs.current->dead && draw(4));
    return -ECOMM;
}

int s3_command(struct s3_session *session, const struct s3_request *request) {
    struct s3_response response;
    int r = s3_send(session, request, &response);
    buffer_free(&response.body);
    return r;
}

int s3_head(struct s3_session *session, const char *key, struct s3_response *response) {
    return s3_send(session, &(struct s3_request){"HeadObject", "HEAD", .key = key}, response);
}

uint64_t s3_now_ms(void) {
    return shared_fs.now_ms;
}

void s3_wait(unsigned ms) {
    if (!shared_fs.current->dead)
        shared_fs_sleep(ms);
}

/* The simulation decides the order of all requests, so a task runs at once. */
void s3_run_in_thread(void *(*run)(void *argument), void *argument) {
    run(argument);
}

struct s3_token s3_token_new(void) {
    struct s3_token token;
    snprintf(token.text, sizeof token.text, "%016" PRIx64, draw(UINT64_MAX));
    return token;
}

void s3_encode(struct buffer *out, const char *text, bool as_path) {
    (void)as_path;
    buffer_print(out, "%s", text);
}
