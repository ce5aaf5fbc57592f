/* CRC32C, through ISA-L, which picks the processor's fastest instructions at run time. */
#pragma once

#include "common/base/util.h"

uint32_t checksum_of(struct span data);
