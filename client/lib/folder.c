#include "client/lib/folder.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"

static bool is_url(const char *path) {
    size_t scheme =
        strspn(path, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+-.");
    return scheme && strncmp(path + scheme, "://", 3) == 0;
}

/* Counts the levels that it makes. Most often only the last one is new, so it begins there. */
static int make_folders(char *path, size_t length, uint32_t *created) {
    while (length > 1 && path[length - 1] == '/')
        length--;
    char kept = path[length];
    path[length] = '\0';
    int r = mkdir(path, 0777) < 0 ? -errno : 0;
    const char *slash = strrchr(path, '/');
    if (r == -ENOENT && slash && slash != path &&
        (r = make_folders(path, (size_t)(slash - path), created)) == 0)
        r = mkdir(path, 0777) < 0 ? -errno : 0;
    *created += r == 0 || *created;
    if (r == -EEXIST || (r < 0 && access(path, F_OK) == 0))
        r = 0;
    path[length] = kept;
    return r;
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
    int descriptor = (int)TEMP_FAILURE_RETRY(open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    return descriptor < 0 ? -errno : descriptor;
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
    int r = open_path(path);
    if (r == -ENOENT) {
        char *copy = strdup(path);
        r = copy ? make_folders(copy, strlen(copy), created) : -ENOMEM;
        free(copy);
        r = r < 0 ? r : open_path(path);
    }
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
