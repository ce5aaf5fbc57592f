/* The images that a copying process has mapped. They stay mapped until the daemon says otherwise,
 * since filling the page tables anew would cost more than the copy. */
#pragma once

#include "common/base/error.h"
#include "common/base/vec.h"
#include "proto/client.pb-c.h"

struct mapping {
    uint64_t image, size;
    uint8_t *data;
    uint64_t populated;
    bool pin_tried;
    void *pinned_in; /* a CUDA context */
    void (*unpin)(struct mapping *mapping);
};

/* A zeroed one is empty. */
struct mappings {
    VEC(struct mapping) list;
};

/* Maps an image so that it can have huge pages, and so that no child or core dump has it. Fails as
 * mmap() does. */
void *image_map(int descriptor, size_t size);

/* Gives a stretch of an image its pages, which is far cheaper than a fault for each. */
void image_populate(uint8_t *data, size_t size);

/* The transfer's image, mapped from `descriptor` if it is new. Takes the descriptor, which may be
 * -1. *out is valid until the next change of the mappings. */
int mappings_get(struct mappings *mappings, const Pb__Transfer *transfer, int descriptor,
                 struct mapping **out, struct error *err);
struct mapping *mappings_find(const struct mappings *mappings, uint64_t image);
void mappings_drop(struct mappings *mappings, uint64_t image);
void mappings_free(struct mappings *mappings);
