#include "common/copy/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include "common/base/text.h"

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
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (data == MAP_FAILED)
        return error_system(err, -errno, "mapping an image of %s", show_size(size).text);
    /* A data loader's workers must not keep images alive. */
    madvise(data, size, MADV_DONTFORK);
    madvise(data, size, MADV_DONTDUMP);
    madvise(data, size, MADV_HUGEPAGE);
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
