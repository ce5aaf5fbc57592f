/* The staging buffers that a copying process has mapped. They stay mapped until the daemon says
 * otherwise, since filling the page tables anew would cost more than the copy. */
#pragma once

#include <stdatomic.h>

#include "common/base/error.h"
#include "common/base/pool.h"
#include "common/base/vec.h"

struct mapping {
    uint64_t staging, size;
    uint8_t *data;
    _Atomic uint64_t populated; /* this much of it has its pages */
    atomic_bool dropped;        /* so background work on it should stop */
    atomic_uint references;
    struct task populating;
    atomic_bool populating_started;
    struct pins *pins; /* common/cuda/pins.c owns these two */
    void (*unpin)(struct mapping *mapping);
};

/* A zeroed one is empty. One thread uses it. */
struct mappings {
    VEC(struct mapping *) list;
};

/* Maps a staging buffer so that it can have huge pages, and so that no child or core dump has it.
 * Fails as mmap() does. */
void *staging_map(int descriptor, size_t size);

/* Gives a stretch of a staging buffer its pages, which is far cheaper than a fault for each. */
void staging_populate(uint8_t *data, size_t size);

/* Populates the whole mapping on one of the pool's threads, unless that has been started before. */
void mapping_populate_in_background(struct mapping *mapping, struct pool *pool);

/* Memory of this process alone, which can be pinned like a staging buffer. NULL if there is none.
 */
struct mapping *mapping_new_private(uint64_t size);

/* A reference keeps it mapped after it has been dropped. Callable from any thread. */
struct mapping *mapping_ref(struct mapping *mapping);
void mapping_unref(struct mapping *mapping);

/* The staging buffer's mapping, made from `descriptor` if it is new. Takes the descriptor, which
 * may be -1. *out is valid until the staging buffer is dropped. */
int mappings_get(struct mappings *mappings, uint64_t staging, uint64_t size, int descriptor,
                 struct mapping **out, struct error *err);
struct mapping *mappings_find(const struct mappings *mappings, uint64_t staging);
void mappings_drop(struct mappings *mappings, uint64_t staging);
void mappings_free(struct mappings *mappings);
