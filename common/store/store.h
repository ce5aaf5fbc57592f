/* A store is a folder of immutable objects. It offers only what an object store can, so that a
 * cluster's file system is never asked for more.
 *
 * A listing is current, and so is the content of an object that is opened with READ_CURRENT. A
 * look-up may fail with -ENOENT for a while although the object exists. No operation needs a lock.
 *
 * Unless its comment says otherwise, a function may block, is callable from any thread, and returns
 * 0 or a negative errno. */
#pragma once

#include <stdatomic.h>

#include "common/base/error.h"
#include "common/base/vec.h"

/* Bulk transfers start at an offset and an address that are multiples of this, and their memory
 * reaches up to the next multiple. */
#define BULK_ALIGNMENT (4 * KIB)

/* Each kind of store embeds this struct at the start of its own. It does the same with struct
 * object and struct upload. */
struct store {
    const struct store_ops *ops;
    atomic_uint references;
    char *path; /* for messages */
    /* How many concurrent transfers it takes to fill a node's network link, or 0 if a few are
     * enough. */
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
    /* While an object is open with one of these two flags, opening it with the other gives -EBUSY.
     * This is only a courtesy to readers: a store may offer it on some nodes only, or not at
     * all. */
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

/* A read-only store fills in only the operations from `open` to `free`. */
struct store_ops {
    int (*open)(struct store *store, const char *name, unsigned flags, struct object **out);
    /* Reads exactly `size` bytes, or fails with -ENODATA. Reads may run side by side. */
    int (*read)(struct object *object, void *data, size_t size, uint64_t offset);
    void (*close)(struct object *object);
    /* Appends the names of objects, uploads, guards and folders, each with its NUL. May be NULL in
     * a store that has no caches and whose manifest says what it holds. */
    int (*list)(struct store *store, struct blobs *names);
    /* Sleeps. All waiting for a store goes through this, so that a simulation can control the
     * time. */
    void (*pause)(struct store *store, unsigned ms);
    /* A store whose operations are slow round trips has these two functions; otherwise both are
     * NULL. start_task() calls `run` concurrently with its caller. The store may also start tasks
     * of its own, to tidy up after finish(). wait_for_tasks() returns once no task is running. */
    void (*start_task)(struct store *store, void (*run)(void *argument), void *argument);
    void (*wait_for_tasks)(struct store *store);
    /* Does not block. */
    void (*free)(struct store *store);

    int (*create)(struct store *store, const struct upload_options *options, struct upload **out);
    /* Creates an upload with the content of an object in `from`, which the store shares or copies
     * by itself. The upload takes no writes. Fails if the store cannot do that. */
    int (*create_copy)(struct store *store, const struct upload_options *options,
                       struct store *from, const char *name, struct upload **out);
    /* May be NULL. Returns the size of the fastest writes for an upload of `bulk_size`; they should
     * start at multiples of that size. Does not block. */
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

    /* Fails with -ENOTSUP if uploads cannot be finished in this store. It may use the two names for
     * its test. */
    int (*probe)(struct store *store, const char *name, const char *other_name);

    /* Creates a small object, or fails with -EEXIST. Of several callers at most one succeeds.
     * Readers may see the object empty at first. */
    int (*put_if_absent)(struct store *store, const char *name, struct span bytes);
    /* Copies an object to a name that is free, without moving its bytes through this node. */
    int (*copy)(struct store *store, const char *from, const char *to);
    /* Sets an object's time to now. */
    int (*touch)(struct store *store, const char *name);
    /* Creates a guard. By removing the guard, other processes can cancel the removals that its
     * creator has decided on but not yet carried out. */
    int (*create_guard)(struct store *store, const char *name);
    /* Removes an object, an upload or a guard. Unless `guard` is NULL, it removes nothing and fails
     * with -ENOENT once the guard of that name has been removed. */
    int (*remove)(struct store *store, const char *name, const char *guard);
    /* Makes all changes of names so far durable. With `parents`, it also makes the folder itself
     * durable, and that many folders around it, which may be new. */
    int (*sync)(struct store *store, unsigned parents);

    int (*open_folder)(struct store *store, const char *name, unsigned flags, struct store **out);
    /* Fails unless the folder is empty. */
    int (*remove_folder)(struct store *store, const char *name);
    /* Fails with -EEXIST if `to` is taken. */
    int (*rename_folder)(struct store *store, const char *from, const char *to);
    /* Whether two stores of this kind are the same folder. */
    bool (*is_same)(struct store *store, struct store *other);
};

/* Neither blocks. store_unref() accepts NULL. */
struct store *store_ref(struct store *store);
void store_unref(struct store *store);

/* The functions from here to store_read() retry for a moment after an I/O error. They return
 * -ENOENT only for a name that a listing lacks as well. If the listing has the name, they wait
 * until the cached miss has expired. */
int store_open(struct store *store, const char *name, unsigned flags, struct object **out);
int store_open_folder(struct store *store, const char *name, unsigned flags, struct store **out);
int store_list(struct store *store, struct blobs *names); /* replaces the names */
int object_read(struct object *object, void *data, size_t size, uint64_t offset);
/* Appends up to `most` bytes from the start of the current object. `status` may be NULL. */
int store_read(struct store *store, const char *name, uint64_t most, struct buffer *out,
               struct object_status *status);

/* These two retry after an I/O error as well. Removing a name that is gone already succeeds. */
int store_remove(struct store *store, const char *name, const char *guard);
/* Creates an empty object, or fails with -EEXIST. */
int store_create_mark(struct store *store, const char *name);

/* Creates an upload, writes the bytes and seals it. On failure nothing is left of it. */
int store_upload(struct store *store, const struct upload_options *options, struct span bytes,
                 struct upload **out);

bool store_is_same(struct store *store, struct store *other);

/* Returns at once for a store that has no tasks. */
void store_wait_for_tasks(struct store *store);

/* Both accept NULL. */
void object_close(struct object *object);
void upload_release(struct upload *upload);

static inline const char *listed_name(const struct blobs *names, size_t index) {
    return (const char *)blobs_get(names, index).data;
}

bool listing_has(const struct blobs *names, const char *name);

/* Adds a name in the form of a listing, with its NUL. Returns false if memory runs out. */
bool listing_add(struct blobs *names, const char *name);

/* Whether a file name from a checkpoint is safe to open, because it stays within the folder. */
bool is_plain_name(struct span name);
