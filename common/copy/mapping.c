#include "common/copy/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/base/text.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define HUGE_PAGE (2 * MIB)
/* Pages are populated in small steps, because the trainer's own mmap() calls wait for each step. */
#define POPULATE_STEP (4 * MIB)

void *staging_map(int descriptor, size_t size) {
    size_t room = round_up(size, HUGE_PAGE) + HUGE_PAGE;
    uint8_t *place = mmap(NULL, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (place == MAP_FAILED)
        return place;
    uint8_t *data = place + -(uintptr_t)place % HUGE_PAGE;
    if (mmap(data, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0) != data) {
        int code = errno;
        munmap(place, room);
        errno = code;
        return MAP_FAILED;
    }
    uint8_t *end = data + round_up(size, (uint64_t)getpagesize());
    if (data > place)
        munmap(place, (size_t)(data - place));
    munmap(end, (size_t)(place + room - end));
    /* A data loader's workers must not keep staging buffers alive. */
    madvise(data, size, MADV_DONTFORK);
    madvise(data, size, MADV_DONTDUMP);
    madvise(data, size, MADV_HUGEPAGE);
    return data;
}

/* Few machines give shared memory huge pages at a fault. From Linux 6.1 on, all can collapse a
 * range into a huge page if the range has at least one small page. The search for free huge pages
 * can take long once they are scarce, so after a failure this uses small pages for a while. */
static void collapse(uint8_t *data, size_t size) {
    enum {
        PAUSE_MS = 1000
    };
    static _Atomic uint64_t next_try_ms;
    if (!size || (uintptr_t)data % HUGE_PAGE || now_ms() < next_try_ms)
        return;
    for (size_t at = 0; at < size; at += HUGE_PAGE)
        madvise(data + at, 1, MADV_POPULATE_WRITE);
    if (madvise(data, size, MADV_COLLAPSE) < 0 && errno != EAGAIN)
        next_try_ms = now_ms() + PAUSE_MS;
}

void staging_populate(uint8_t *data, size_t size) {
    collapse(data, round_down(size, HUGE_PAGE));
    madvise(data, size, MADV_POPULATE_WRITE);
}

static void populate_whole(struct task *task) {
    struct mapping *mapping = CONTAINER_OF(task, struct mapping, populating);
    for (uint64_t at; !mapping->dropped && (at = mapping->populated) < mapping->size;) {
        uint64_t size = MIN(POPULATE_STEP, mapping->size - at);
        staging_populate(mapping->data + at, size);
        /* A copy that has begun meanwhile populates the rest as it goes. */
        atomic_compare_exchange_strong(&mapping->populated, &at, at + size);
    }
    mapping_unref(mapping);
}

void mapping_populate_in_background(struct mapping *mapping, struct pool *pool) {
    if (atomic_exchange(&mapping->populating_started, true))
        return;
    mapping->populating.run = populate_whole;
    pool_submit(pool, &mapping_ref(mapping)->populating);
}

struct mapping *mapping_new_private(uint64_t size) {
    struct mapping *mapping = malloc(sizeof *mapping);
    void *data = mapping
                     ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                     : MAP_FAILED;
    if (data == MAP_FAILED) {
        free(mapping);
        return NULL;
    }
    madvise(data, size, MADV_DONTFORK);
    *mapping = (struct mapping){.size = size, .data = data, .references = 1};
    return mapping;
}

struct mapping *mapping_ref(struct mapping *mapping) {
    atomic_fetch_add(&mapping->references, 1);
    return mapping;
}

void mapping_unref(struct mapping *mapping) {
    if (!mapping || atomic_fetch_sub(&mapping->references, 1) > 1)
        return;
    if (mapping->unpin)
        mapping->unpin(mapping);
    munmap(mapping->data, mapping->size);
    free(mapping);
}

static struct mapping **find(const struct mappings *mappings, uint64_t staging_id) {
    for (size_t i = 0; i < mappings->list.count; i++)
        if (mappings->list.at[i]->staging_id == staging_id)
            return &mappings->list.at[i];
    return NULL;
}

struct mapping *mappings_find(const struct mappings *mappings, uint64_t staging_id) {
    struct mapping **found = find(mappings, staging_id);
    return found ? *found : NULL;
}

static int add(struct mappings *mappings, uint64_t staging_id, uint64_t size, int descriptor,
               struct error *err) {
    struct mapping *mapping = vec_reserve(&mappings->list, 1) ? malloc(sizeof *mapping) : NULL;
    if (!mapping)
        return error_memory(err);
    void *data = staging_map(descriptor, size);
    if (data == MAP_FAILED) {
        int r = error_system(err, -errno, "mapping a staging buffer of %s", show_size(size).text);
        free(mapping);
        return r;
    }
    *mapping =
        (struct mapping){.staging_id = staging_id, .size = size, .data = data, .references = 1};
    mappings->list.at[mappings->list.count++] = mapping;
    return 0;
}

int mappings_get(struct mappings *mappings, uint64_t staging_id, uint64_t size, int descriptor,
                 struct mapping **out, struct error *err) {
    int r = find(mappings, staging_id) ? 0 : add(mappings, staging_id, size, descriptor, err);
    if (descriptor >= 0)
        close(descriptor);
    if (r < 0)
        return r;
    struct mapping *mapping = mappings_find(mappings, staging_id);
    if (!mapping || mapping->size != size)
        return error_set(err, -EBADMSG, "a staging buffer has changed its size");
    *out = mapping;
    return 0;
}

void mappings_drop(struct mappings *mappings, uint64_t staging_id) {
    struct mapping **found = find(mappings, staging_id);
    if (!found)
        return;
    struct mapping *mapping = *found;
    *found = mappings->list.at[--mappings->list.count];
    mapping->dropped = true;
    mapping_unref(mapping);
}

void mappings_free(struct mappings *mappings) {
    while (mappings->list.count)
        mappings_drop(mappings, mappings->list.at[0]->staging_id);
    vec_free(&mappings->list);
}
