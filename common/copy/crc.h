/* CRC32C without its first and last inversion, so that the CRCs of neighbouring ranges can be
 * combined. */
#pragma once

#include "common/base/util.h"

/* Continues a CRC over `data`. */
uint32_t crc_extend(uint32_t crc, struct span data);

/* Continues a CRC over `size` zeros. The CRC of A followed by B is crc_skip(crc of A, size of B) ^
 * crc_extend(0, B). */
uint32_t crc_skip(uint32_t crc, uint64_t size);

/* Like crc_extend(), without the processor's instruction. Tests compare the two. */
uint32_t crc_extend_portable(uint32_t crc, struct span data);

/* Returns the standard CRC32C, with the inversions, as stored for a block or a manifest's
 * section. */
static inline uint32_t checksum_of(struct span data) {
    return ~crc_extend(UINT32_MAX, data);
}
