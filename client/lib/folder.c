#include "client/lib/folder.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/store/folder_message.h"
#include "common/store/posix.h"
#include "common/store/url.h"

/* Reads /proc, because umask() can only read the mask by setting it, which would race with other
 * threads. */
static mode_t current_umask(void) {
    mode_t mask = 022;
    char line[128];
    FILE *status = fopen("/proc/self/status", "re");
    while (status && fgets(line, sizeof line, status)) {
        if (strncmp(line, "Umask:", 6) == 0) {
            mask = (mode_t)strtoul(line + 6, NULL, 8);
            break;
        }
    }
    if (status)
        fclose(status);
    return mask;
}

static int open_path(const char *path) {
    uint32_t created = 0;
    return posix_open_path(path, 0, &created);
}

/* If the path names a file, this opens the file's folder. The file's name is not resolved, since it
 * may be a link into a cache. */
static int open_to_load(struct open_folder *folder, const char *path) {
    int r = open_path(path);
    struct stat status;
    if (r != -ENOTDIR || stat(path, &status) < 0 || !S_ISREG(status.st_mode))
        return r;
    const char *slash = strrchr(path, '/');
    char *parent = slash ? strndup(path, (size_t)(slash + 1 - path)) : strdup(".");
    r = parent ? open_path(parent) : -ENOMEM;
    free(parent);
    folder->message.is_file = true;
    return r;
}

static int create_and_open(const char *path, uint32_t *created) {
    int r = posix_open_path(path, FOLDER_CREATE, created);
    if (r >= 0 && faccessat(r, ".", W_OK, AT_EACCESS) < 0 && (errno == EACCES || errno == EROFS)) {
        int refused = -errno;
        close(r);
        return refused;
    }
    return r;
}

int folder_name(struct open_folder *folder, const char *path, bool for_save, struct error *err) {
    *folder = (struct open_folder){.descriptor = -1, .message = PB__FOLDER__INIT};
    if (!path || !*path)
        return error_set(err, -EINVAL, "the checkpoint's path is empty");
    if (path_is_url(path))
        return error_set(
            err, -EPROTONOSUPPORT,
            "%s is a URL, which a daemon on another node does not open for a trainer; run "
            "one on this node",
            show_text(span_of(path)).text);
    path_spell_out(&folder->path, path);
    folder->message.path = to_binary(buffer_span(&folder->path));
    folder->message.file_mode = for_save ? 0666 & ~current_umask() : 0;
    return folder->path.failed ? error_memory(err) : 0;
}

/* Goes by the URL's ending, because asking the service would cost a request. */
static bool names_a_file(const char *url) {
    static const char *const endings[] = {".safetensors", ".index.json",    ".bin",      ".pt",
                                          ".pth",         "/manifest.dcpd", "/.metadata"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (span_ends_with(span_of(url), endings[i]))
            return true;
    return false;
}

static int open_url(struct open_folder *folder, const char *url, bool for_save, struct error *err) {
    *folder = (struct open_folder){.descriptor = -1, .message = PB__FOLDER__INIT};
    int r = url_spell_out(&folder->path, url, err);
    if (r < 0)
        return r;
    const char *whole = buffer_text(&folder->path), *slash = strrchr(whole, '/');
    size_t parent = slash ? (size_t)(slash - whole) : 0;
    folder->message.path = to_binary(buffer_span(&folder->path));
    folder->message.is_file = !for_save && names_a_file(url) && parent >= strlen(S3_SCHEME);
    char *prefix = strndup(whole, folder->message.is_file ? parent : folder->path.count);
    if (!prefix)
        return error_memory(err);
    /* The daemon tells folders apart by device and inode, so a URL gets hashes in their place. */
    const char *endpoint = getenv("AWS_ENDPOINT_URL");
    folder->message.device = hash_short(span_of(endpoint ? endpoint : ""));
    folder->message.inode = hash_short(span_of(prefix));
    r = url_create_descriptor(prefix, err);
    free(prefix);
    folder->descriptor = MAX(r, -1);
    return MIN(r, 0);
}

int folder_open(struct open_folder *folder, const char *path, bool for_save, struct error *err) {
    if (path && path_is_url(path))
        return open_url(folder, path, for_save, err);
    int r = folder_name(folder, path, for_save, err);
    if (r < 0)
        return r;
    r = for_save ? create_and_open(path, &folder->message.created) : open_to_load(folder, path);
    struct stat status;
    if (r >= 0 && fstat(folder->descriptor = r, &status) < 0)
        r = -errno;
    if (r < 0)
        return error_system(err, r,
                            for_save       ? "cannot save to the folder %s"
                            : r == -ENOENT ? "there is no checkpoint at %s"
                                           : "cannot load from the folder %s",
                            show_text(buffer_span(&folder->path)).text);
    folder->message.device = status.st_dev;
    folder->message.inode = status.st_ino;
    return 0;
}

void folder_close(struct open_folder *folder) {
    if (folder->descriptor >= 0)
        close(folder->descriptor);
    buffer_free(&folder->path);
}

static int open_store(const char *path, bool for_save, struct store **store, char **file,
                      struct error *err) {
    struct open_folder folder;
    char *name = NULL;
    int r = folder_open(&folder, path, for_save, err);
    if (r == 0)
        r = folder_message_copy_file(&folder.message, &name, err);
    if (r == 0 && name && !file)
        r = error_set(err, -ENOTDIR, "%s is a file, and no root", show_text(span_of(path)).text);
    if (r == 0) {
        r = store_from_message(&folder.message, folder.descriptor, store, err);
        folder.descriptor = -1;
    }
    if (r == 0 && file)
        *file = name;
    else
        free(name);
    folder_close(&folder);
    return r;
}

int folder_open_store(const char *path, struct store **store, char **file, struct error *err) {
    return open_store(path, false, store, file, err);
}

int folder_create_store(const char *path, struct store **store, struct error *err) {
    return open_store(path, true, store, NULL, err);
}
