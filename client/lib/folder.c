#include "client/lib/folder.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/store/folder_message.h"
#include "common/store/posix.h"

/* Python's pathlib makes "s3:/bucket" of "s3://bucket". */
static bool is_url(const char *path) {
    static const char *const schemes[] = {"s3",   "s3a", "gs", "gcs", "az",   "abfs", "abfss",
                                          "hdfs", "oss", "r2", "hf",  "http", "https"};
    size_t size = strspn(path, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+-.");
    for (size_t i = 0; strncmp(path + size, ":/", 2) == 0 && i < COUNT_OF(schemes); i++)
        if (span_equal((struct span){(const uint8_t *)path, size}, span_of(schemes[i])))
            return true;
    return size && strncmp(path + size, "://", 3) == 0;
}

/* umask() can only be read by setting it, which would race with other threads. */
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

/* A file to load stands for its folder. Its name is kept, since it may be a link into a cache. */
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
    if (is_url(path))
        return error_set(err, -EPROTONOSUPPORT,
                         "%s is a URL, and dcpd works with folders; mount that storage and give "
                         "its path",
                         show_text(span_of(path)).text);
    path_spell_out(&folder->path, path);
    folder->message.path = to_binary(buffer_span(&folder->path));
    folder->message.file_mode = for_save ? 0666 & ~current_umask() : 0;
    return folder->path.failed ? error_memory(err) : 0;
}

int folder_open(struct open_folder *folder, const char *path, bool for_save, struct error *err) {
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

int folder_open_store(const char *path, struct store **store, char **file, struct error *err) {
    struct open_folder folder;
    char *name = NULL;
    int r = folder_open(&folder, path, false, err);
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
