#include "common/copy/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/base/text.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define HUGE_PAGE (2 * MIB)

void *image_map(int descriptor, size_t size) {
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
    /* A data loader's workers must not keep images alive. */
    madvise(data, size, MADV_DONTFORK);
    madvise(data, size, MADV_DONTDUMP);
    madvise(data, size, MADV_HUGEPAGE);
    return data;
}

/* Few machines give shared memory huge pages at a fault, but from Linux 6.1 on all collapse into
 * one a stretch that has a single small page. Looking for free ones can take long once they are
 * scarce, so after a failure small ones do for a while. */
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

void image_populate(uint8_t *data, size_t size) {
    collapse(data, round_down(size, HUGE_PAGE));
    madvise(data, size, MADV_POPULATE_WRITE);
}

struct mapping *mappings_find(const struct mappings *mappings, uint64_t image) {
    for (size_t i = 0; i < mappings->list.count; i++)
        if (mappings->list.at[i].image == image)
            return &mappings->list.at[i];
    return NULL;
}

static int add(struct mappings *mappings, const Pb__Transfer *transfer, int descriptor,
               struct error *err) {
    size_t size = transfer->image_size;
    if (!vec_reserve(&mappings->list, 1))
        return error_memory(err);
    void *data = image_map(descriptor, size);
    if (data == MAP_FAILED)
        return error_system(err, -errno, "mapping an image of %s", show_size(size).text);
    mappings->list.at[mappings->list.count++] =
        (struct mapping){.image = transfer->image, .size = size, .data = data};
    return 0;
}

int mappings_get(struct mappings *mappings, const Pb__Transfer *transfer, int descriptor,
                 struct mapping **out, struct error *err) {
    int r = mappings_find(mappings, transfer->image) ? 0 : add(mappings, transfer, descriptor, err);
    if (descriptor >= 0)
        close(descriptor);
    if (r < 0)
        return r;
    *out = mappings_find(mappings, transfer->image);
    if (!*out || (*out)->size != transfer->image_size)
        return error_set(err, -EBADMSG, "an image has changed its size");
    return 0;
}

void mappings_drop(struct mappings *mappings, uint64_t image) {
    struct mapping *mapping = mappings_find(mappings, image);
    if (!mapping)
        return;
    if (mapping->unpin)
        mapping->unpin(mapping);
    munmap(mapping->data, mapping->size);
    *mapping = mappings->list.at[--mappings->list.count];
}

void mappings_free(struct mappings *mappings) {
    while (mappings->list.count)
        mappings_drop(mappings, mappings->list.at[0].image);
    vec_free(&mappings->list);
}
