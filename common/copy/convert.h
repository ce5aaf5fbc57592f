/* Conversions between floating-point dtypes. They go through float32, and round as PyTorch does.
 * The dtypes are those of dtype_is_float(). Stored elements need no alignment. */
#pragma once

#include <stddef.h>
#include <stdint.h>

void convert_widen(unsigned dtype, const uint8_t *from, float *to, size_t count);
void convert_narrow(unsigned dtype, const float *from, uint8_t *to, size_t count);

/* Converts float64 to float32 for numbers that convert_narrow() gets next. It rounds to odd, so
 * that the two steps together round only once. */
void convert_round_to_odd(const uint8_t *from, float *to, size_t count);

/* Unpacks two E2M1 numbers from each byte, the low half first. */
void convert_widen_pairs(const uint8_t *from, float *to, size_t bytes);

void convert_scale(float *numbers, size_t count, float factor);
