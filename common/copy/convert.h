/* Conversions between floating-point dtypes, by way of float32, that round as PyTorch does. The
 * dtypes are those of dtype_is_float(). Stored elements need no alignment. */
#pragma once

#include <stddef.h>
#include <stdint.h>

void convert_widen(unsigned dtype, const uint8_t *from, float *to, size_t count);
void convert_narrow(unsigned dtype, const float *from, uint8_t *to, size_t count);

/* From float64, for numbers that are then narrowed: these are rounded to odd, so that the two steps
 * together round only once. */
void convert_on_the_way(const uint8_t *from, float *to, size_t count);

/* Two E2M1 numbers from each of `bytes`, the low half first. */
void convert_widen_pairs(const uint8_t *from, float *to, size_t bytes);

void convert_scale(float *numbers, size_t count, float factor);
