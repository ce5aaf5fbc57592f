#include "daemon/server/confinement.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/message.h"
#include "common/base/text.h"
#include "common/store/posix.h"

/* What follows the root in the path, or NULL. */
static char *below(char *path, const char *root) {
    size_t length = strlen(root);
    while (length && root[length - 1] == '/')
        length--;
    bool within = strncmp(path, root, length) == 0 && (path[length] == '/' || !path[length]);
    return within ? path + length : NULL;
}

/* Opens one name at a time, each relative to the last, so that no symbolic link can be swapped in
 * meanwhile. */
static int descend(const char *root, char *rest, Pb__Folder *folder, bool create) {
    mode_t file_mode = folder->file_mode & 0666, mode = file_mode | (file_mode & 0444) >> 2;
    int at = open(root, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    at = at < 0 ? -errno : at;
    folder->created = 0;
    folder->is_file = false;
    for (char *name; at >= 0 && (name = strsep(&rest, "/"));) {
        if (!*name)
            continue;
        struct stat status;
        int next = posix_open_child(at, name, FOLDER_NO_LINK | (create ? FOLDER_CREATE : 0),
                                    mode | 0700, &folder->created);
        if (next < 0) {
            mode_t kind = fstatat(at, name, &status, AT_SYMLINK_NOFOLLOW) == 0 ? status.st_mode : 0;
            if (S_ISLNK(kind))
                next = -ELOOP;
            if (S_ISREG(kind) && !create && rest && !*rest) {
                folder->is_file = true;
                break;
            }
        }
        close(at);
        at = next;
    }
    return at;
}

int confined_open(const struct options *options, Pb__Folder *folder, bool create,
                  struct error *err) {
    struct shown shown = show_text(from_binary(folder->path));
    struct buffer path = {0};
    buffer_add(&path, folder->path.data, folder->path.len);
    buffer_add(&path, "/", 1);
    int r = path.failed ? -ENOMEM : -ELOOP;
    bool plain = strlen(buffer_text(&path)) == path.count && !strstr(buffer_text(&path), "/../");
    for (size_t i = 0; plain && !path.failed && i < options->roots.count; i++) {
        char *rest = below((char *)path.at, options->roots.at[i]);
        if (rest) {
            r = descend(options->roots.at[i], rest, folder, create);
            break;
        }
    }
    buffer_free(&path);
    struct stat status;
    if (r == -ELOOP)
        return error_set(err, -EACCES,
                         "%s is not within the daemon's --root folders, or leads through '..' or a "
                         "symbolic link",
                         shown.text);
    if (r < 0)
        return error_system(err, r,
                            r == -ENOENT && !create ? "there is no checkpoint at %s"
                                                    : "cannot open the folder %s",
                            shown.text);
    if (fstat(r, &status) == 0) {
        folder->device = status.st_dev;
        folder->inode = status.st_ino;
    }
    folder->confined = true;
    return r;
}
