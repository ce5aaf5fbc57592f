/* Fingerprints that stand for larger things, such as a layout. */
#pragma once

#include "common/base/util.h"

struct hash {
    uint8_t bytes[16];
};

struct hash hash_of(struct span data);
uint64_t hash_short(struct span data);

static inline bool hash_equal(struct hash a, struct hash b) {
    return memcmp(a.bytes, b.bytes, sizeof a.bytes) == 0;
}
