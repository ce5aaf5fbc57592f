/* A store is a folder of immutable objects. It offers what an object store can, so that a cluster's
 * file system is never asked for more.
 *
 * A listing is current, and so is the content of an object that opens with READ_CURRENT. A look-up
 * may fail with -ENOENT for a while although the object exists. No operation needs a lock.
 *
 * Unless a function says otherwise it may block, is callable from any thread, and returns 0 or a
 * negative errno. */
#pragma once

#include <stdatomic.h>

#include "common/base/error.h"
#include "common/base/vec.h"

/* Bulk transfers start at an offset and an address that are multiples of this, and their memory
 * reaches up to the next multiple. */
#define BULK_ALIGNMENT (4 * KIB)

/* Each kind of store begins its own struct with this one, and likewise for the next two. */
struct store {
    const struct store_ops *ops;
    atomic_uint references;
    char *path; /* for messages */
    /* How many transfers at a time it takes to fill a node's link, if that is many; or 0. */
    unsigned transfers;
};

struct object_status {
    uint64_t size, modified_ns;
};

/* An object that is open for reading. */
struct object {
    struct store *store;
    struct object_status status;
};

/* An object that is being written. */
struct upload {
    struct store *store;
};

enum read_flags {
    READ_BULK = 1,    /* in bulk transfers, which may bypass caches */
    READ_CACHED = 2,  /* with READ_BULK: use a cache that already holds the object */
    READ_CURRENT = 4, /* objects of this name get replaced, and the newest is wanted */
    /* While the object is open for one of these two, opening it for the other gives -EBUSY. This is
     * a courtesy to readers, which a store may extend to some nodes only, or to none. */
    READ_TO_KEEP = 8,
    READ_TO_REMOVE = 16,
};

struct upload_options {
    const char *name;
    /* The upload is listed under this name until it is finished. Whoever removes that name cancels
     * the upload, which then can never finish. */
    const char *temporary_name;
    uint64_t bulk_size; /* if it is written in bulk transfers, its size; otherwise 0 */
    bool only_if_absent;
};

enum folder_flags {
    FOLDER_CREATE = 1,
    FOLDER_NO_LINK = 2, /* fail with -ELOOP or -ENOTDIR if it is a link to a folder elsewhere */
};

/* A store that can only be read has the first group alone. */
struct store_ops {
    int (*open)(struct store *store, const char *name, unsigned flags, struct object **out);
    /* Reads exactly `size` bytes, or fails with -ENODATA. Reads may run side by side. */
    int (*read)(struct object *object, void *data, size_t size, uint64_t offset);
    void (*close)(struct object *object);
    /* Appends the names of objects, uploads, guards and folders, each with its NUL. NULL in a store
     * that has no caches and whose manifest says what it holds. */
    int (*list)(struct store *store, struct blobs *names);
    /* Waits. All waiting for a store is done here, so that a simulation can keep the time. */
    void (*pause)(struct store *store, unsigned ms);
    /* Does not block. */
    void (*free)(struct store *store);

    int (*create)(struct store *store, const struct upload_options *options, struct upload **out);
    /* An upload that has the content of an object in `from`, which the store shares or copies by
     * itself. It takes no writes. Fails wherever the store cannot do that. */
    int (*create_copy)(struct store *store, const struct upload_options *options,
                       struct store *from, const char *name, struct upload **out);
    /* May be NULL. For an upload of that size: writes go quickest in pieces of this size, at
     * multiples of it. Does not block. */
    uint64_t (*part_size)(uint64_t bulk_size);
    /* Writes may come in any order, and run side by side. */
    int (*write)(struct upload *upload, struct span data, uint64_t offset);
    /* Makes what has been written durable. Nothing more can be written. */
    int (*seal)(struct upload *upload);
    /* Gives a sealed upload its name atomically, in the place of any object that has the name.
     * Fails with -ENOENT if the upload was cancelled. After other errors it may still have
     * finished. */
    int (*finish)(struct upload *upload);
    /* Frees the upload, whether or not it is finished, and changes nothing. Does not block. */
    void (*release)(struct upload *upload);

    /* Fails with -ENOTSUP if uploads cannot be finished here. It may use the two names meanwhile.
     */
    int (*probe)(struct store *store, const char *name, const char *other_name);

    /* Creates a small object, or fails with -EEXIST. Of several callers at most one succeeds.
     * Readers may see the object empty at first. */
    int (*put_if_absent)(struct store *store, const char *name, struct span bytes);
    /* Copies an object to a name that is free, without moving its bytes through this node. */
    int (*copy)(struct store *store, const char *from, const char *to);
    /* Sets an object's time to now. */
    int (*touch)(struct store *store, const char *name);
    /* A guard lets others cancel removals that its maker has decided on and not yet carried out. */
    int (*create_guard)(struct store *store, const char *name);
    /* Removes an object, an upload or a guard. Unless `guard` is NULL, it removes nothing and fails
     * with -ENOENT once the guard of that name has been removed. */
    int (*remove)(struct store *store, const char *name, const char *guard);
    /* Makes the changes of names so far durable; and, with `parents`, the folder itself and that
     * many folders around it, which may be new. */
    int (*sync)(struct store *store, unsigned parents);

    int (*open_folder)(struct store *store, const char *name, unsigned flags, struct store **out);
    /* Fails unless the folder is empty. */
    int (*remove_folder)(struct store *store, const char *name);
    /* Fails with -EEXIST if `to` is taken. */
    int (*rename_folder)(struct store *store, const char *from, const char *to);
    /* Whether two stores with these operations are the same folder. */
    bool (*is_same)(struct store *store, struct store *other);
};

/* These two do not block. The second accepts NULL. */
struct store *store_ref(struct store *store);
void store_unref(struct store *store);

/* The next five try again for a moment after an I/O error. They give -ENOENT only for a name that a
 * listing lacks as well, and otherwise wait until the cached miss has expired. */
int store_open(struct store *store, const char *name, unsigned flags, struct object **out);
int store_open_folder(struct store *store, const char *name, unsigned flags, struct store **out);
int store_list(struct store *store, struct blobs *names); /* replaces the names */
int object_read(struct object *object, void *data, size_t size, uint64_t offset);
/* Appends up to `most` bytes from the start of the current object. `status` may be NULL. */
int store_read(struct store *store, const char *name, uint64_t most, struct buffer *out,
               struct object_status *status);

/* These too try again. A name that is already gone is no error for the first. */
int store_remove(struct store *store, const char *name, const char *guard);
int store_create_mark(struct store *store, const char *name); /* an empty object, or -EEXIST */

/* Creates an upload, writes the bytes and seals it. On failure nothing is left of it. */
int store_upload(struct store *store, const struct upload_options *options, struct span bytes,
                 struct upload **out);

bool store_is_same(struct store *store, struct store *other);

/* These two accept NULL. */
void object_close(struct object *object);
void upload_release(struct upload *upload);

static inline const char *listed_name(const struct blobs *names, size_t index) {
    return (const char *)blobs_get(names, index).data;
}

bool listing_has(const struct blobs *names, const char *name);

/* Adds a name as a listing has it. False if memory runs out. */
bool listing_add(struct blobs *names, const char *name);

/* Whether a name that a checkpoint gives stays within its folder. */
bool is_plain_name(struct span name);
