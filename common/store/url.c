#include "common/store/url.h"

#include <fcntl.h>
#include <limits.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"

#define LETTERS_AND_DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
#define SEALS (F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE)
#define DESCRIPTOR_MAX (4 * MIB)

enum {
    /* A key has at most 1,024 bytes, and a step's folder and file names take some. */
    URL_MAX = 800
};

const struct url_stores *url_stores;

bool path_is_url(const char *path) {
    static const char *const schemes[] = {"s3",   "s3a", "gs", "gcs", "az",   "abfs", "abfss",
                                          "hdfs", "oss", "r2", "hf",  "http", "https"};
    size_t size = strspn(path, LETTERS_AND_DIGITS "+-.");
    for (size_t i = 0; strncmp(path + size, ":/", 2) == 0 && i < COUNT_OF(schemes); i++)
        if (strlen(schemes[i]) == size && strncasecmp(path, schemes[i], size) == 0)
            return true;
    return size && strncmp(path + size, "://", 3) == 0;
}

int url_spell_out(struct buffer *out, const char *url, struct error *err) {
    struct shown shown = show_text(span_of(url));
    if (strncasecmp(url, "s3:/", 4) != 0)
        return error_set(err, -EPROTONOSUPPORT,
                         "%s is a URL of a kind that dcpd does not know; give a folder, or "
                         "s3://BUCKET/PREFIX with AWS_ENDPOINT_URL for a store other than AWS's",
                         shown.text);
    const char *at = url + 3 + strspn(url + 3, "/");
    size_t bucket = strcspn(at, "/");
    if (!bucket || strspn(at, LETTERS_AND_DIGITS ".-_") != bucket || strlen(url) > URL_MAX)
        return error_set(err, -EINVAL,
                         "%s has no valid bucket, or is over %d bytes; write s3://BUCKET/PREFIX",
                         shown.text, URL_MAX);
    buffer_print(out, "s3:/");
    for (size_t size; (size = strcspn(at, "/")); at += size + strspn(at + size, "/")) {
        if (size <= 2 && strspn(at, ".") >= size)
            return error_set(err, -EINVAL,
                             "%s has a '.' or '..', which a bucket does not resolve; leave it out",
                             shown.text);
        buffer_print(out, "/%.*s", (int)size, at);
    }
    return out->failed ? error_memory(err) : 0;
}

int url_create_descriptor(const char *url, struct error *err) {
    char folder[PATH_MAX];
    struct buffer content = {0};
    buffer_add(&content, url, strlen(url) + 1);
    if (!getcwd(folder, sizeof folder))
        *folder = '\0';
    buffer_add(&content, folder, strlen(folder) + 1);
    for (char **variable = environ; *variable; variable++)
        buffer_add(&content, *variable, strlen(*variable) + 1);
    int r = content.failed ? error_memory(err)
                           : memfd_create("dcpd-url", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (!content.failed &&
        (r < 0 || write(r, content.at, content.count) != (ssize_t)content.count ||
         fcntl(r, F_ADD_SEALS, SEALS) < 0)) {
        int code = -errno;
        if (r >= 0)
            close(r);
        r = error_system(err, code, "passing on the settings for %s", show_text(span_of(url)).text);
    }
    buffer_free(&content);
    return r;
}

int url_read_descriptor(int descriptor, struct buffer *out, struct error *err) {
    struct stat status;
    /* Only a memfd has seals, so after this check neither fstat() nor pread() can hang. */
    int seals = fcntl(descriptor, F_GET_SEALS);
    bool sound = seals >= 0 && (seals & SEALS) == SEALS && fstat(descriptor, &status) == 0 &&
                 status.st_size > 0 && (uint64_t)status.st_size <= DESCRIPTOR_MAX;
    size_t size = sound ? (size_t)status.st_size : 0;
    char *data = sound ? (char *)buffer_extend(out, size) : NULL;
    if (sound && !data)
        return error_memory(err);
    if (!sound || pread(descriptor, data, size, 0) != (ssize_t)size || data[size - 1] ||
        strlen(data) + 1 == size || strlen(data) > URL_MAX || !url_is_s3(span_of(data)))
        return error_set(err, -EBADMSG, "a URL came without its settings");
    return 0;
}
