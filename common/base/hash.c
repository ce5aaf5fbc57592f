#include "common/base/hash.h"

/* Inlined so that libdcp does not depend on the shared library. */
#define XXH_INLINE_ALL
#include <xxhash.h>

struct hash hash_of(struct span data) {
    XXH128_hash_t value = XXH3_128bits(data.size ? (const void *)data.data : "", data.size);
    struct hash hash;
    memcpy(hash.bytes, &value, sizeof hash.bytes);
    return hash;
}

uint64_t hash_short(struct span data) {
    return XXH3_64bits(data.size ? (const void *)data.data : "", data.size);
}
