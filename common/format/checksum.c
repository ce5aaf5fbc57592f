#include "common/format/checksum.h"

#include "common/copy/crc.h"

uint32_t checksum_of(struct span data) {
    return ~crc_extend(UINT32_MAX, data);
}
