#include "common/base/intern.h"

#include <errno.h>

#include "common/base/hash.h"

static uint32_t *slot_of(const struct intern *set, struct span key) {
    size_t mask = set->slot_count - 1;
    for (size_t i = hash_short(key) & mask;; i = (i + 1) & mask) {
        uint32_t *slot = &set->slots[i];
        if (!*slot || span_equal(blobs_get(&set->keys, *slot - 1), key))
            return slot;
    }
}

static bool grow(struct intern *set) {
    size_t count = MAX(set->slot_count * 4, 64);
    uint32_t *slots = new_array(count, sizeof *slots);
    if (!slots)
        return false;
    free(set->slots);
    set->slots = slots;
    set->slot_count = count;
    for (size_t i = 0; i < blobs_count(&set->keys); i++)
        *slot_of(set, blobs_get(&set->keys, i)) = (uint32_t)i + 1;
    return true;
}

uint32_t intern_find(const struct intern *set, struct span key) {
    return set->slots ? *slot_of(set, key) - 1 : NO_INDEX;
}

int intern_add(struct intern *set, struct span key, uint32_t *index) {
    if (blobs_count(&set->keys) * 2 >= set->slot_count && !grow(set))
        return -ENOMEM;
    uint32_t *slot = slot_of(set, key);
    bool added = !*slot;
    if (added) {
        if (!blobs_add(&set->keys, key))
            return -ENOMEM;
        *slot = (uint32_t)blobs_count(&set->keys);
    }
    if (index)
        *index = *slot - 1;
    return added;
}

void intern_free(struct intern *set) {
    blobs_free(&set->keys);
    free(set->slots);
    *set = (struct intern){0};
}
