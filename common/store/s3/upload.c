/* Every upload is a multipart upload, whatever its size. The repository's removals rely on another
 * process being able to cancel an upload permanently, and a single PUT cannot be cancelled.
 *
 * An upload's record is a small object under its temporary name. It holds the upload's id and final
 * name, so that other processes can find and abort the upload. The Python package's
 * integrations/_bucket.py reads records too. */
#include <inttypes.h>
#include <stdio.h>

#include "common/base/machine.h"
#include "common/store/s3/internal.h"
#include "common/store/s3/spool.h"
#include "common/store/s3/xml.h"

#define MIN_PART_SIZE (8 * MIB)
/* Copied parts can be large, since no bytes pass through this node, but each copy must finish well
 * within the timeout of a request. */
#define MIN_COPIED_PART_SIZE (256 * MIB)
#define TEMPORARY_SUFFIX ".unfinished"

enum {
    MAX_PARTS = 10000
};

struct part {
    struct spool *spool; /* while the part is being assembled from smaller writes */
    uint64_t filled;
    char *etag;
};

struct s3_upload {
    struct upload upload;
    struct s3_key key, record_key;
    struct s3_token token;
    struct buffer query; /* "uploadId=..." */
    bool only_if_absent;
    atomic_bool cancelled;

    uint64_t size, part_size; /* `size` is 0 for a small upload, which collects in `whole` */
    struct buffer whole;
    pthread_mutex_t mutex;
    size_t part_count;
    struct part parts[];
};

static struct s3_upload *upload_of(struct upload *upload) {
    return CONTAINER_OF(upload, struct s3_upload, upload);
}

static struct s3_session *session_of(const struct s3_upload *upload) {
    return s3_of(upload->upload.store)->session;
}

uint64_t s3_part_size(uint64_t bulk_size) {
    return MAX(MIN_PART_SIZE, round_up(divide_up(bulk_size, MAX_PARTS), MIB));
}

void s3_release(struct upload *upload) {
    struct s3_upload *own = upload_of(upload);
    for (size_t i = 0; i < own->part_count; i++) {
        spool_free(own->parts[i].spool);
        free(own->parts[i].etag);
    }
    buffer_free(&own->query);
    buffer_free(&own->whole);
    store_unref(upload->store);
    free(own);
}

static int abort_upload(struct s3_session *session, const char *key, const char *query) {
    int r = s3_command(session,
                       &(struct s3_request){"AbortMultipartUpload", "DELETE", key, .query = query});
    return r == -ENOENT ? 0 : r;
}

static int create_multipart_upload(struct s3_upload *upload) {
    struct s3_request request = {"CreateMultipartUpload", "POST", upload->key.text,
                                 "uploads=", .headers = {{S3_TOKEN_HEADER, upload->token.text}}};
    struct s3_response response;
    char id[2048];
    int r = s3_send(session_of(upload), &request, &response);
    xml_find(buffer_span(&response.body), "UploadId", id, sizeof id);
    buffer_free(&response.body);
    if (r == 0 && !*id)
        return error_explain(-EPROTO, "the service gave no id for an upload");
    buffer_print(&upload->query, "uploadId=");
    s3_encode(&upload->query, id, false);
    return r == 0 && upload->query.failed ? -ENOMEM : r;
}

static int put_record(const struct s3_upload *upload, const char *name) {
    struct buffer content = {0};
    buffer_print(&content, "%s\n%s", buffer_text(&upload->query), name);
    int r = content.failed
                ? -ENOMEM
                : s3_command(session_of(upload),
                             &(struct s3_request){"PutObject", "PUT", upload->record_key.text,
                                                  .body = buffer_span(&content)});
    buffer_free(&content);
    if (r < 0)
        abort_upload(session_of(upload), upload->key.text, buffer_text(&upload->query));
    return r;
}

/* An upload without a temporary name gets no record. */
static int create(struct store *store, const struct upload_options *options, uint64_t part_size,
                  struct s3_upload **out) {
    size_t count = options->bulk_size ? divide_up(options->bulk_size, part_size) : 1;
    struct s3_upload *upload = calloc(1, sizeof *upload + count * sizeof *upload->parts);
    if (!upload)
        return -ENOMEM;
    upload->upload.store = store_ref(store);
    upload->key = s3_key_of(store, options->name);
    upload->token = s3_token_new();
    upload->only_if_absent = options->only_if_absent;
    upload->size = options->bulk_size;
    upload->part_size = part_size;
    upload->part_count = count;
    pthread_mutex_init(&upload->mutex, NULL);
    int r = create_multipart_upload(upload);
    if (r == 0 && options->temporary_name) {
        upload->record_key = s3_key_of(store, options->temporary_name);
        r = put_record(upload, options->name);
    }
    if (r < 0)
        s3_release(&upload->upload);
    else
        *out = upload;
    return r;
}

int s3_create(struct store *store, const struct upload_options *options, struct upload **out) {
    struct s3_upload *upload = NULL;
    int r = create(store, options, s3_part_size(options->bulk_size), &upload);
    if (r == 0)
        *out = &upload->upload;
    return r;
}

int s3_abort(struct store *store, const char *name) {
    if (*name != '.' || !span_ends_with(span_of(name), TEMPORARY_SUFFIX))
        return 0;
    struct s3_session *session = s3_of(store)->session;
    struct s3_response record;
    int r = s3_send(session,
                    &(struct s3_request){"GetObject", "GET", .key = s3_key_of(store, name).text},
                    &record);
    char *query = (char *)record.body.at, *target = r == 0 && query ? strchr(query, '\n') : NULL;
    if (target && strncmp(query, "uploadId=", 9) == 0) {
        *target++ = '\0';
        r = abort_upload(session, s3_key_of(store, target).text, query);
    }
    buffer_free(&record.body);
    return r;
}

/* The caller has put the part's body, or the source to copy, in `request`. */
static int send_part(struct s3_upload *upload, size_t index, struct s3_request request) {
    struct buffer query = {0};
    struct s3_response response = {0};
    buffer_print(&query, "partNumber=%zu&%s", index + 1, buffer_text(&upload->query));
    request.method = "PUT";
    request.key = upload->key.text;
    request.query = buffer_text(&query);
    int r = query.failed ? -ENOMEM : s3_send(session_of(upload), &request, &response);
    if (r == 0 && response.body.count)
        xml_find(buffer_span(&response.body), "ETag", response.etag, sizeof response.etag);
    if (r == 0 && !(upload->parts[index].etag = strdup(response.etag)))
        r = -ENOMEM;
    buffer_free(&response.body);
    buffer_free(&query);
    return r;
}

/* Writes to a cancelled upload succeed, like writes to a removed file. Only s3_finish() fails. */
static int upload_part(struct s3_upload *upload, size_t index, struct span data) {
    int r = upload->cancelled
                ? 0
                : send_part(upload, index, (struct s3_request){"UploadPart", .body = data});
    if (r == -ENOENT)
        upload->cancelled = true;
    return r == -ENOENT ? 0 : r;
}

static uint64_t size_of_part(const struct s3_upload *upload, size_t index) {
    return MIN(upload->part_size, upload->size - index * upload->part_size);
}

static int write_within_part(struct s3_upload *upload, struct span data, uint64_t offset) {
    size_t index = offset / upload->part_size;
    uint64_t size = size_of_part(upload, index);
    if (data.size == size)
        return upload_part(upload, index, data);
    struct part *part = &upload->parts[index];
    pthread_mutex_lock(&upload->mutex);
    int r = part->spool ? 0 : spool_new(size, &part->spool);
    struct spool *spool = part->spool;
    pthread_mutex_unlock(&upload->mutex);
    if (r < 0 || (r = spool_write(spool, data, offset % upload->part_size)) < 0)
        return r;
    pthread_mutex_lock(&upload->mutex);
    bool full = (part->filled += data.size) == size;
    if (full)
        part->spool = NULL;
    pthread_mutex_unlock(&upload->mutex);
    if (!full)
        return 0;
    r = upload_part(upload, index, spool_content(spool));
    spool_free(spool);
    return r;
}

int s3_write(struct upload *upload, struct span data, uint64_t offset) {
    struct s3_upload *own = upload_of(upload);
    if (!own->size) {
        if (offset != own->whole.count)
            return -ESPIPE;
        buffer_add(&own->whole, data.data, data.size);
        return own->whole.failed ? -ENOMEM : 0;
    }
    int r = offset <= own->size && data.size <= own->size - offset ? 0 : -EFBIG;
    for (uint64_t size; r == 0 && data.size; offset += size, data = span_from(data, size)) {
        size = MIN(data.size, own->part_size - offset % own->part_size);
        r = write_within_part(own, (struct span){data.data, size}, offset);
    }
    return r;
}

int s3_seal(struct upload *upload) {
    struct s3_upload *own = upload_of(upload);
    int r = own->size ? 0 : upload_part(own, 0, buffer_span(&own->whole));
    buffer_free(&own->whole);
    for (size_t i = 0; r == 0 && !own->cancelled && i < own->part_count; i++)
        r = own->parts[i].etag ? 0 : -ENODATA;
    return r;
}

static int complete(const struct s3_upload *upload) {
    struct buffer parts = {0};
    buffer_print(&parts, "<CompleteMultipartUpload>");
    for (size_t i = 0; i < upload->part_count; i++)
        buffer_print(&parts, "<Part><PartNumber>%zu</PartNumber><ETag>%s</ETag></Part>", i + 1,
                     upload->parts[i].etag);
    buffer_print(&parts, "</CompleteMultipartUpload>");
    struct s3_request request = {"CompleteMultipartUpload",
                                 "POST",
                                 upload->key.text,
                                 buffer_text(&upload->query),
                                 {{"If-None-Match", upload->only_if_absent ? "*" : NULL},
                                  {"Content-Type", "application/xml"}},
                                 .body = buffer_span(&parts)};
    int r = parts.failed ? -ENOMEM : s3_command(session_of(upload), &request);
    request.headers[0].value = NULL;
    if (r == -ENOTSUP && upload->only_if_absent)
        r = s3_command(session_of(upload), &request);
    buffer_free(&parts);
    return r;
}

struct record_removal {
    struct s3_session *session;
    struct s3_key key;
};

static void run_record_removal(void *argument) {
    struct record_removal *removal = argument;
    s3_command(removal->session,
               &(struct s3_request){"DeleteObject", "DELETE", .key = removal->key.text});
    free(removal);
}

/* The next step of a save does not wait for this removal. If it fails, a later cleanup removes the
 * record like any other leftover. */
static void start_record_removal(const struct s3_upload *upload) {
    struct record_removal *removal = malloc(sizeof *removal);
    if (!removal)
        return;
    *removal = (struct record_removal){session_of(upload), upload->record_key};
    s3_start_task(upload->upload.store, run_record_removal, removal);
}

int s3_finish(struct upload *upload) {
    const struct s3_upload *own = upload_of(upload);
    struct s3_response found;
    if (own->cancelled)
        return -ENOENT;
    /* This look-up stands in for the condition on a service that ignores it. */
    int r = own->only_if_absent ? s3_head(session_of(own), own->key.text, &found) : -ENOENT;
    if (r != -ENOENT)
        return r < 0 ? r : -EEXIST;
    r = complete(own);
    /* If the reply was lost, the retry finds the upload gone or the name taken. The object's token
     * then shows that the first attempt succeeded. */
    if ((r == -ENOENT || r == -EEXIST) && s3_head(session_of(own), own->key.text, &found) == 0 &&
        strcmp(found.token.text, own->token.text) == 0)
        r = 0;
    if (r == 0 && *own->record_key.text)
        start_record_removal(own);
    return r;
}

static int copy_parts(struct s3_upload *upload, const struct store *from, const char *name) {
    struct buffer source = {0};
    buffer_print(&source, "/%s/", s3_session_bucket(s3_of(from)->session));
    s3_encode(&source, s3_key_of(from, name).text, true);
    int r = source.failed ? -ENOMEM : 0;
    for (size_t i = 0; r == 0 && upload->size && i < upload->part_count; i++) {
        char range[64];
        uint64_t begin = i * upload->part_size;
        snprintf(range, sizeof range, "bytes=%" PRIu64 "-%" PRIu64, begin,
                 begin + size_of_part(upload, i) - 1);
        /* AWS takes no range for a source of 5 MB or less. */
        r = send_part(upload, i,
                      (struct s3_request){"UploadPartCopy",
                                          .headers = {{"x-amz-copy-source", buffer_text(&source)},
                                                      {"x-amz-copy-source-range",
                                                       upload->part_count > 1 ? range : NULL}}});
    }
    buffer_free(&source);
    return r;
}

int s3_create_copy(struct store *store, const struct upload_options *options, struct store *from,
                   const char *name, struct upload **out) {
    if (from->ops != store->ops)
        return -EXDEV;
    struct s3_upload *upload = NULL;
    int r = create(store, options, MAX(MIN_COPIED_PART_SIZE, s3_part_size(options->bulk_size)),
                   &upload);
    if (r != 0)
        return r;
    if ((r = copy_parts(upload, from, name)) == 0) {
        *out = &upload->upload;
        return 0;
    }
    abort_upload(session_of(upload), upload->key.text, buffer_text(&upload->query));
    if (options->temporary_name)
        store_remove(store, options->temporary_name, NULL);
    s3_release(&upload->upload);
    return r;
}

int s3_copy_object(struct store *store, const char *from, const char *to, bool only_if_absent) {
    struct s3_response source;
    struct upload *upload = NULL;
    int r = s3_head(s3_of(store)->session, s3_key_of(store, from).text, &source);
    struct upload_options options = {to, NULL, source.size, only_if_absent};
    if (r != 0 || (r = s3_create_copy(store, &options, store, from, &upload)) != 0)
        return r;
    if ((r = s3_seal(upload)) < 0 || (r = s3_finish(upload)) < 0)
        abort_upload(s3_of(store)->session, upload_of(upload)->key.text,
                     buffer_text(&upload_of(upload)->query));
    s3_release(upload);
    return r;
}
