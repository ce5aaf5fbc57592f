/* CRC32C without its first and last inversion, so that the sums of neighbouring stretches join. */
#pragma once

#include "common/base/util.h"

/* The sum so far, taken on over `data`. */
uint32_t crc_extend(uint32_t crc, struct span data);

/* Likewise over this many zeros. The sum of a and then b is crc_skip(a's, b's size) ^ b's from 0.
 */
uint32_t crc_skip(uint32_t crc, uint64_t size);

/* For tests: without the processor's instruction. */
uint32_t crc_extend_portable(uint32_t crc, struct span data);

/* With the inversions: the checksum of a block or a manifest's section. */
static inline uint32_t checksum_of(struct span data) {
    return ~crc_extend(UINT32_MAX, data);
}
