#include "common/format/checksum.h"

#include <isa-l/crc.h>

uint32_t checksum_of(struct span data) {
    uint32_t crc = UINT32_MAX;
    for (size_t done = 0; done < data.size; done += GIB)
        crc = crc32_iscsi((uint8_t *)data.data + done, (int)MIN(data.size - done, GIB), crc);
    return ~crc;
}
