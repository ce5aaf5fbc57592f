#include "common/store/posix.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/closer.h"

struct posix_store {
    struct store store;
    const struct file_system *fs;
    int folder;
    mode_t file_mode, folder_mode;
    bool confined;
    bool created; /* the call that opened the folder made it */
};

struct posix_object {
    struct object object;
    int file;
    unsigned flags;
};

struct posix_upload {
    struct upload upload;
    int file; /* -1 once it is sealed */
    uint64_t bulk_size;
    bool only_if_absent;
    const char *temporary_name; /* stored after `name`, in the same allocation */
    char name[];
};

static const struct store_ops posix_ops;

static struct posix_store *posix_of(const struct store *store) {
    return CONTAINER_OF(store, struct posix_store, store);
}

static unsigned link_flag(const struct posix_store *posix) {
    return posix->confined ? OPEN_NO_LINK : 0;
}

static int open_file(const struct posix_store *posix, const char *name, unsigned flags) {
    unsigned how = link_flag(posix) | (flags & READ_BULK ? OPEN_DIRECT : 0) |
                   (flags & READ_CACHED ? OPEN_CACHED : 0) |
                   (flags & READ_TO_REMOVE ? OPEN_WRITABLE : 0);
    int file = flags & READ_CURRENT ? -ENOENT : posix->fs->open(posix->folder, name, how, 0);
    if (file != -ENOENT)
        return file;
    posix->fs->refresh(posix->folder, name);
    return posix->fs->open(posix->folder, name, how, 0);
}

static int posix_open(struct store *store, const char *name, unsigned flags, struct object **out) {
    const struct posix_store *posix = posix_of(store);
    struct posix_object opened = {{.store = store}, open_file(posix, name, flags), flags};
    if (opened.file < 0)
        return opened.file;
    int r = posix->fs->status(opened.file, &opened.object.status);
    if (r == 0 && flags & (READ_TO_KEEP | READ_TO_REMOVE) &&
        !posix->fs->try_lock(opened.file, flags & READ_TO_REMOVE))
        r = -EBUSY;
    struct posix_object *object = r < 0 ? NULL : malloc(sizeof *object);
    if (!object) {
        posix->fs->close(opened.file);
        return r < 0 ? r : -ENOMEM;
    }
    *object = opened;
    store_ref(store);
    *out = &object->object;
    return 0;
}

static int posix_read(struct object *object, void *data, size_t size, uint64_t offset) {
    const struct posix_object *opened = CONTAINER_OF(object, struct posix_object, object);
    const struct file_system *fs = posix_of(object->store)->fs;
    size_t room = opened->flags & READ_BULK ? round_up(size, BULK_ALIGNMENT) : size;
    for (size_t done = 0; done < size;) {
        ssize_t got = fs->read(opened->file, (uint8_t *)data + done, room - done, offset + done);
        if (got == -EINTR)
            continue;
        if (got <= 0)
            return got ? (int)got : -ENODATA;
        done += (size_t)got;
    }
    return 0;
}

static void posix_close(struct object *object) {
    struct posix_object *opened = CONTAINER_OF(object, struct posix_object, object);
    /* The daemon's event loop closes the manifests that were kept for readers, and it must not
     * block. */
    if (opened->flags & READ_TO_KEEP)
        close_in_background(opened->file);
    else
        posix_of(object->store)->fs->close(opened->file);
    store_unref(object->store);
    free(opened);
}

static int posix_list(struct store *store, struct blobs *names) {
    return posix_of(store)->fs->list(posix_of(store)->folder, names);
}

static void posix_pause(struct store *store, unsigned ms) {
    posix_of(store)->fs->pause(ms);
}

static void posix_free(struct store *store) {
    close_in_background(posix_of(store)->folder);
    free(store->path);
    free(posix_of(store));
}

/* Takes the file, which has the temporary name, and removes it on failure. */
static int wrap_upload(struct store *store, const struct upload_options *options, int file,
                       int result, struct upload **out) {
    const struct posix_store *posix = posix_of(store);
    size_t name_size = strlen(options->name) + 1, more = strlen(options->temporary_name) + 1;
    struct posix_upload *upload = result < 0 ? NULL : malloc(sizeof *upload + name_size + more);
    if (!upload) {
        if (file >= 0)
            posix->fs->close(file);
        posix->fs->remove(posix->folder, options->temporary_name);
        return result < 0 ? result : -ENOMEM;
    }
    *upload = (struct posix_upload){{store_ref(store)},
                                    file,
                                    options->bulk_size,
                                    options->only_if_absent,
                                    upload->name + name_size};
    memcpy(upload->name, options->name, name_size);
    memcpy(upload->name + name_size, options->temporary_name, more);
    *out = &upload->upload;
    return 0;
}

static int posix_create(struct store *store, const struct upload_options *options,
                        struct upload **out) {
    const struct posix_store *posix = posix_of(store);
    int file =
        posix->fs->open(posix->folder, options->temporary_name,
                        OPEN_CREATE | (options->bulk_size ? OPEN_DIRECT : 0), posix->file_mode);
    if (file < 0)
        return file;
    /* Preallocate, because direct writes that extend a file are serialized, and because a full disk
     * is better found now. */
    int r = options->bulk_size
                ? posix->fs->reserve(file, round_up(options->bulk_size, BULK_ALIGNMENT))
                : 0;
    return wrap_upload(store, options, file, r, out);
}

/* The copy is a hard link. Sealing syncs the file, and with it the count of its links. */
static int posix_create_copy(struct store *store, const struct upload_options *options,
                             struct store *from, const char *name, struct upload **out) {
    const struct posix_store *posix = posix_of(store);
    int r = from->ops != store->ops ? -EXDEV
                                    : posix->fs->link(posix_of(from)->folder, name, posix->folder,
                                                      options->temporary_name);
    if (r < 0)
        return r;
    struct upload_options complete = *options;
    complete.bulk_size = 0;
    int file = open_file(posix, options->temporary_name, 0);
    return wrap_upload(store, &complete, file, MIN(file, 0), out);
}

static struct posix_upload *upload_of(struct upload *upload) {
    return CONTAINER_OF(upload, struct posix_upload, upload);
}

static int write_all(const struct file_system *fs, int file, struct span data, uint64_t offset) {
    for (size_t done = 0; done < data.size;) {
        ssize_t put = fs->write(file, data.data + done, data.size - done, offset + done);
        if (put == -EINTR)
            continue;
        if (put <= 0)
            return put ? (int)put : -EIO;
        done += (size_t)put;
    }
    return 0;
}

static int posix_write(struct upload *upload, struct span data, uint64_t offset) {
    if (upload_of(upload)->bulk_size)
        data.size = round_up(data.size, BULK_ALIGNMENT);
    return write_all(posix_of(upload->store)->fs, upload_of(upload)->file, data, offset);
}

static int posix_seal(struct upload *upload) {
    struct posix_upload *own = upload_of(upload);
    const struct file_system *fs = posix_of(upload->store)->fs;
    /* The last write was rounded up to BULK_ALIGNMENT, so the padding is cut off. */
    int r = own->bulk_size % BULK_ALIGNMENT ? fs->truncate(own->file, own->bulk_size) : 0;
    if (r == 0)
        r = fs->sync(own->file);
    int closed = fs->close(own->file);
    own->file = -1;
    return r < 0 ? r : closed;
}

static bool is_unsupported(int code) {
    return code == -ENOSYS || code == -ENOTSUP || code == -EPERM || code == -EXDEV ||
           code == -EINVAL;
}

/* Uses a hard link, which is atomic. On a file system without hard links, it can only check before
 * it renames. */
static int rename_if_absent(const struct posix_store *posix, const char *from, const char *to) {
    int r = posix->fs->link(posix->folder, from, posix->folder, to);
    if (r == 0)
        return posix->fs->remove(posix->folder, from);
    if (!is_unsupported(r))
        return r;
    int file = open_file(posix, to, READ_CURRENT);
    if (file >= 0)
        posix->fs->close(file);
    return file == -ENOENT ? posix->fs->rename(posix->folder, from, to) : file < 0 ? file : -EEXIST;
}

static int posix_finish(struct upload *upload) {
    const struct posix_upload *own = upload_of(upload);
    const struct posix_store *posix = posix_of(upload->store);
    int r = own->only_if_absent ? rename_if_absent(posix, own->temporary_name, own->name)
                                : posix->fs->rename(posix->folder, own->temporary_name, own->name);
    return is_unsupported(r) ? -ENOTSUP : r;
}

static void posix_release(struct upload *upload) {
    close_in_background(upload_of(upload)->file);
    store_unref(upload->store);
    free(upload_of(upload));
}

/* Tests only whether renaming is supported. The save itself will report any other fault. */
static int posix_probe(struct store *store, const char *name, const char *other_name) {
    const struct posix_store *posix = posix_of(store);
    int file = posix->fs->open(posix->folder, name, OPEN_CREATE, 0600);
    if (file < 0)
        return 0;
    posix->fs->close(file);
    int r = posix->fs->rename(posix->folder, name, other_name);
    if (r < 0)
        store_remove(store, name, NULL);
    store_remove(store, other_name, NULL);
    return is_unsupported(r) ? -ENOTSUP : 0;
}

/* An empty file needs no room, so it can be made on a full disk. */
static int posix_put_if_absent(struct store *store, const char *name, struct span bytes) {
    const struct posix_store *posix = posix_of(store);
    int file = posix->fs->open(posix->folder, name, OPEN_CREATE, posix->file_mode | 0600);
    if (file < 0)
        return file;
    int r = write_all(posix->fs, file, bytes, 0);
    if (r == 0 && bytes.size)
        r = posix->fs->sync(file);
    int closed = posix->fs->close(file);
    if (r < 0 || closed < 0)
        posix->fs->remove(posix->folder, name);
    return r < 0 ? r : closed;
}

static int posix_copy(struct store *store, const char *from, const char *to) {
    return posix_of(store)->fs->link(posix_of(store)->folder, from, posix_of(store)->folder, to);
}

static int posix_touch(struct store *store, const char *name) {
    return posix_of(store)->fs->touch(posix_of(store)->folder, name);
}

static int posix_create_guard(struct store *store, const char *name) {
    const struct posix_store *posix = posix_of(store);
    return posix->fs->make_folder(posix->folder, name, posix->folder_mode);
}

/* A guard holds at most this one file, for a moment. */
struct guarded_path {
    char text[NAME_MAX + sizeof "/removed"];
};

static struct guarded_path path_in_guard(const char *guard) {
    struct guarded_path path;
    snprintf(path.text, sizeof path.text, "%s/removed", guard);
    return path;
}

/* The guard's creator may still be moving a file into it. */
static int remove_guard(const struct posix_store *posix, const char *guard) {
    int r = posix->fs->remove_folder(posix->folder, guard);
    if (r != -ENOTEMPTY && r != -EEXIST)
        return r;
    posix->fs->refresh(posix->folder, path_in_guard(guard).text);
    posix->fs->remove(posix->folder, path_in_guard(guard).text);
    r = posix->fs->remove_folder(posix->folder, guard);
    return r == -ENOTEMPTY || r == -EEXIST ? -EAGAIN : r;
}

static int remove_once(const struct posix_store *posix, const char *name, const char *guard) {
    if (!guard) {
        int r = posix->fs->remove(posix->folder, name);
        return r == -EISDIR ? remove_guard(posix, name) : r;
    }
    int r = posix->fs->rename(posix->folder, name, path_in_guard(guard).text);
    return r < 0 ? r : posix->fs->remove(posix->folder, path_in_guard(guard).text);
}

static int posix_remove(struct store *store, const char *name, const char *guard) {
    const struct posix_store *posix = posix_of(store);
    int r = remove_once(posix, name, guard);
    if (r != -ENOENT)
        return r;
    posix->fs->refresh(posix->folder, name);
    return remove_once(posix, name, guard);
}

static int posix_sync(struct store *store, unsigned parents) {
    int r = 0;
    for (unsigned level = 0; r == 0 && level <= parents; level++)
        r = posix_of(store)->fs->sync_folder(posix_of(store)->folder, level);
    return r;
}

static int posix_open_folder(struct store *store, const char *name, unsigned flags,
                             struct store **out) {
    const struct posix_store *posix = posix_of(store);
    unsigned how = flags & FOLDER_NO_LINK ? OPEN_NO_LINK : link_flag(posix);
    /* If the folder exists, a failure to make it is ignored, since this user need not have that
     * right. */
    int made = flags & FOLDER_CREATE
                   ? posix->fs->make_folder(posix->folder, name, posix->folder_mode)
                   : -EEXIST;
    int folder = posix->fs->open_folder(posix->folder, name, how);
    if (folder == -ENOENT) {
        posix->fs->refresh(posix->folder, name);
        folder = posix->fs->open_folder(posix->folder, name, how);
    }
    if (folder < 0)
        return folder == -ENOENT && made < 0 && made != -EEXIST ? made : folder;

    struct buffer path = {0};
    buffer_print(&path, "%s/%s", store->path, name);
    struct store *child = posix_store_new(folder, buffer_text(&path), posix_store_options(store));
    bool failed = path.failed || !child;
    buffer_free(&path);
    if (failed) {
        store_unref(child);
        return -ENOMEM;
    }
    posix_of(child)->created = made == 0;
    *out = child;
    return 0;
}

static int posix_remove_folder(struct store *store, const char *name) {
    return posix_of(store)->fs->remove_folder(posix_of(store)->folder, name);
}

static int posix_rename_folder(struct store *store, const char *from, const char *to) {
    int r = posix_of(store)->fs->rename(posix_of(store)->folder, from, to);
    return r == -ENOTEMPTY || r == -EISDIR ? -EEXIST : r;
}

static bool posix_is_same(struct store *store, struct store *other) {
    struct stat a, b;
    return fstat(posix_of(store)->folder, &a) == 0 && fstat(posix_of(other)->folder, &b) == 0 &&
           a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

static const struct store_ops posix_ops = {
    .open = posix_open,
    .read = posix_read,
    .close = posix_close,
    .list = posix_list,
    .pause = posix_pause,
    .free = posix_free,
    .create = posix_create,
    .create_copy = posix_create_copy,
    .write = posix_write,
    .seal = posix_seal,
    .finish = posix_finish,
    .release = posix_release,
    .probe = posix_probe,
    .put_if_absent = posix_put_if_absent,
    .copy = posix_copy,
    .touch = posix_touch,
    .create_guard = posix_create_guard,
    .remove = posix_remove,
    .sync = posix_sync,
    .open_folder = posix_open_folder,
    .remove_folder = posix_remove_folder,
    .rename_folder = posix_rename_folder,
    .is_same = posix_is_same,
};

struct store *posix_store_new(int folder, const char *path, struct posix_options options) {
    struct posix_store *posix = malloc(sizeof *posix);
    char *copy = strdup(path);
    if (!posix || !copy) {
        close_in_background(folder);
        free(posix);
        free(copy);
        return NULL;
    }
    *posix = (struct posix_store){
        .store = {&posix_ops, 1, copy, 0},
        .fs = options.file_system ? options.file_system : &linux_file_system,
        .folder = folder,
        .file_mode = options.file_mode,
        .folder_mode = options.file_mode | (options.file_mode & 0444) >> 2 | 0700,
        .confined = options.confined,
    };
    return &posix->store;
}

int posix_store_descriptor(const struct store *store) {
    return posix_of(store)->folder;
}

struct posix_options posix_store_options(const struct store *store) {
    const struct posix_store *posix = posix_of(store);
    return (struct posix_options){posix->file_mode, posix->confined, posix->fs};
}

int posix_open_child(int parent, const char *name, unsigned flags, mode_t folder_mode,
                     uint32_t *created) {
    struct posix_store borrowed = {.store = {&posix_ops, 1, (char *)"", 0},
                                   .fs = &linux_file_system,
                                   .folder = parent,
                                   .folder_mode = folder_mode};
    struct store *child = NULL;
    int r = store_open_folder(&borrowed.store, name, flags, &child);
    if (r < 0)
        return r;
    *created += posix_of(child)->created || *created;
    r = posix_of(child)->folder;
    posix_of(child)->folder = -1;
    store_unref(child);
    return r;
}

static int open_plainly(const char *path, int access) {
    int folder = (int)TEMP_FAILURE_RETRY(open(path, access | O_DIRECTORY | O_CLOEXEC));
    return folder >= 0 ? folder : -errno;
}

/* Closes `parent`, which may be an error code. */
static int open_last_part(int parent, const char *name, unsigned flags, uint32_t *created) {
    if (parent < 0)
        return parent;
    int folder = posix_open_child(parent, name, flags, 0777, created);
    close(parent);
    return folder;
}

/* Opens the path through its parent, and goes further up only if that fails, since most often just
 * the last folder is missing. Truncates `path`. */
static int open_from_the_end(char *path, unsigned flags, uint32_t *created) {
    for (size_t end = strlen(path); end > 1 && path[end - 1] == '/'; end--)
        path[end - 1] = '\0';
    char *slash = strrchr(path, '/');
    if (!slash || slash == path)
        return posix_open_child(AT_FDCWD, path, flags, 0777, created);
    *slash = '\0';
    int parent = open_plainly(path, O_PATH);
    int folder = open_last_part(parent, slash + 1, flags, created);
    if (folder != -ENOENT || (parent >= 0 && !(flags & FOLDER_CREATE)))
        return folder;
    return open_last_part(open_from_the_end(path, flags, created), slash + 1, flags, created);
}

int posix_open_path(const char *path, unsigned flags, uint32_t *created) {
    /* A node's cache may still have a folder that another node has removed. Opening it would
     * succeed, whereas mkdir() asks the server. So a folder to write to is always made first. */
    int r = flags & FOLDER_CREATE ? -ENOENT : open_plainly(path, O_RDONLY);
    if (r != -ENOENT)
        return r;
    char *copy = strdup(path);
    r = copy ? open_from_the_end(copy, flags, created) : -ENOMEM;
    free(copy);
    return r;
}
