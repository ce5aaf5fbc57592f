/* A set of byte strings, numbered in order of arrival. A zeroed one is empty. */
#pragma once

#include "common/base/vec.h"

struct intern {
    struct blobs keys;
    uint32_t *slots; /* open addressing; a key's number plus one, or 0 */
    size_t slot_count;
};

/* Returns the key's number, or NO_INDEX. */
uint32_t intern_find(const struct intern *set, struct span key);

/* Returns 1 if the key is new, 0 if it was there, or -ENOMEM. `index` may be NULL. */
int intern_add(struct intern *set, struct span key, uint32_t *index);

void intern_free(struct intern *set);
