/* The staging buffers that a copying process has mapped. They stay mapped until the daemon drops
 * them, since filling the page tables again would cost more than the copy. */
#pragma once

#include <stdatomic.h>

#include "common/base/error.h"
#include "common/base/pool.h"
#include "common/base/vec.h"

struct mapping {
    uint64_t staging_id, size;
    uint8_t *data;
    _Atomic uint64_t populated; /* this many bytes from the start have their pages */
    atomic_bool dropped;        /* tells background work on the mapping to stop */
    atomic_uint references;
    struct task populating;
    atomic_bool populating_started;
    struct pins *pins; /* common/cuda/pins.c owns `pins` and `unpin` */
    void (*unpin)(struct mapping *mapping);
};

/* A zeroed struct is empty. Only one thread may use it. */
struct mappings {
    VEC(struct mapping *) list;
};

/* Maps a staging buffer so that it can have huge pages, and so that no child or core dump includes
 * it. Fails as mmap() does. */
void *staging_map(int descriptor, size_t size);

/* Allocates the pages of a range of a staging buffer, which is far cheaper than a fault for each
 * page. */
void staging_populate(uint8_t *data, size_t size);

/* Populates the whole mapping on one of the pool's threads, unless that has been started before. */
void mapping_populate_in_background(struct mapping *mapping, struct pool *pool);

/* Returns private memory that can be pinned like a staging buffer, or NULL if memory runs out. */
struct mapping *mapping_new_private(uint64_t size);

/* A reference keeps the memory mapped after the buffer has been dropped. Callable from any
 * thread. */
struct mapping *mapping_ref(struct mapping *mapping);
void mapping_unref(struct mapping *mapping);

/* Finds the staging buffer's mapping, or maps `descriptor` if the buffer is new. Closes the
 * descriptor, which may be -1. *out is valid until the staging buffer is dropped. */
int mappings_get(struct mappings *mappings, uint64_t staging_id, uint64_t size, int descriptor,
                 struct mapping **out, struct error *err);
struct mapping *mappings_find(const struct mappings *mappings, uint64_t staging_id);
void mappings_drop(struct mappings *mappings, uint64_t staging_id);
void mappings_free(struct mappings *mappings);
