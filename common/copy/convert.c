#include "common/copy/convert.h"

#include <stdbool.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "common/tensor/dtype.h"

/* The loops below have no branch, so that the compiler turns them into vector code. Clang 14
 * gives a function with clones no symbol that other files could link to. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif
#define INLINE static inline __attribute__((always_inline))

#define FLOAT_INFINITY 0x7f800000
#define FLOAT_NAN 0x7fc00000

/* A floating-point format of fewer than 32 bits. `largest`, `overflow` and `nan` are codes without
 * the sign bit. */
struct small_float {
    int32_t bits, mantissa_bits, bias;
    int32_t largest, overflow, nan;
};

static const struct small_float float16 = {16, 10, 15, 0x7bff, 0x7c00, 0x7e00};
static const struct small_float e5m2 = {8, 2, 15, 0x7b, 0x7c, 0x7f};
static const struct small_float e4m3 = {8, 3, 7, 0x7e, 0x7e, 0x7f};
/* The FNUZ formats have neither infinity nor a negative zero. The code of negative zero is their
 * NaN. */
static const struct small_float e4m3_fnuz = {8, 3, 8, 0x7f, 0x80, 0x80};
static const struct small_float e5m2_fnuz = {8, 2, 16, 0x7f, 0x80, 0x80};
static const struct small_float e2m1 = {4, 1, 1, 7, 7, 7};

INLINE float float_of(uint32_t bits) {
    float number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

INLINE uint32_t bits_of(float number) {
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

INLINE float power_of_two(int32_t exponent) {
    return float_of((uint32_t)(exponent + 127) << 23);
}

INLINE uint32_t load(const uint8_t *from, size_t index, int32_t bits) {
    uint16_t code;
    if (bits == 8)
        return from[index];
    memcpy(&code, from + index * sizeof code, sizeof code);
    return code;
}

INLINE void store(uint8_t *to, size_t index, int32_t bits, uint32_t code) {
    uint16_t wide = (uint16_t)code;
    if (bits == 8)
        to[index] = (uint8_t)code;
    else
        memcpy(to + index * sizeof wide, &wide, sizeof wide);
}

INLINE float widen_one(struct small_float type, uint32_t code) {
    int32_t sign = 1 << (type.bits - 1), size = (int32_t)code & (sign - 1);
    uint32_t shifted = (uint32_t)size << (23 - type.mantissa_bits);
    /* Subnormals are computed from their integer value, since arithmetic on float32's own
     * subnormals would be slow. */
    uint32_t tiny = bits_of((float)size * power_of_two(1 - type.bias - type.mantissa_bits));
    uint32_t bits =
        size < 1 << type.mantissa_bits ? tiny : shifted + ((uint32_t)(127 - type.bias) << 23);
    bits = size > type.largest ? shifted | FLOAT_INFINITY : bits;
    bits |= (code & (uint32_t)sign) << (32 - type.bits);
    return float_of(type.nan == sign && code == (uint32_t)sign ? FLOAT_NAN : bits);
}

INLINE uint32_t narrow_one(struct small_float type, float number) {
    int32_t dropped = 23 - type.mantissa_bits, size = (int32_t)(bits_of(number) & 0x7fffffff);
    uint32_t to_even = (1u << (dropped - 1)) - 1 + (uint32_t)(size >> dropped & 1);
    uint32_t normal = ((uint32_t)size - ((uint32_t)(127 - type.bias) << 23) + to_even) >> dropped;
    /* Adding the anchor leaves the rounded subnormal in the lowest bits. */
    float anchor = power_of_two(dropped + 1 - type.bias);
    uint32_t tiny = bits_of(float_of((uint32_t)size) + anchor) - bits_of(anchor);

    int32_t code = (int32_t)(size < (128 - type.bias) << 23 ? tiny : normal);
    code = code > type.largest ? type.overflow : code;
    code = size > FLOAT_INFINITY ? type.nan : code;
    uint32_t sign = bits_of(number) >> 31 << (type.bits - 1);
    return type.nan == 1 << (type.bits - 1) && code == 0 ? 0 : (uint32_t)code | sign;
}

INLINE void widen_all(struct small_float type, const uint8_t *restrict from, float *restrict to,
                      size_t count) {
    for (size_t i = 0; i < count; i++)
        to[i] = widen_one(type, load(from, i, type.bits));
}

INLINE void narrow_all(struct small_float type, const float *restrict from, uint8_t *restrict to,
                       size_t count) {
    for (size_t i = 0; i < count; i++)
        store(to, i, type.bits, narrow_one(type, from[i]));
}

INLINE uint32_t narrow_bfloat16(uint32_t bits) {
    uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (int32_t)(bits & 0x7fffffff) > FLOAT_INFINITY ? FLOAT_NAN >> 16 : rounded;
}

/* E8M0 is an exponent alone. Ties round up. */
INLINE uint32_t narrow_e8m0(uint32_t bits) {
    uint32_t exponent = bits >> 23 & 0xff;
    bool up = (bits & 0x7fffff) >= (exponent ? 0x400000u : 0x600000u);
    return exponent + (up & (exponent != 0xff));
}

VECTORIZED static void widen(unsigned dtype, const uint8_t *restrict from, float *restrict to,
                             size_t count) {
    switch (dtype) {
    case DTYPE_FLOAT16:
        widen_all(float16, from, to, count);
        break;
    case DTYPE_E4M3:
        widen_all(e4m3, from, to, count);
        break;
    case DTYPE_E5M2:
        widen_all(e5m2, from, to, count);
        break;
    case DTYPE_E4M3_FNUZ:
        widen_all(e4m3_fnuz, from, to, count);
        break;
    case DTYPE_E5M2_FNUZ:
        widen_all(e5m2_fnuz, from, to, count);
        break;
    case DTYPE_E8M0:
        for (size_t i = 0; i < count; i++)
            to[i] = float_of((uint32_t)from[i] << 23 |
                             (uint32_t)((from[i] == 0) | (from[i] == 0xff)) << 22);
        break;
    case DTYPE_BFLOAT16:
        for (size_t i = 0; i < count; i++)
            to[i] = float_of(load(from, i, 16) << 16);
        break;
    case DTYPE_FLOAT64:
        for (size_t i = 0; i < count; i++) {
            double number;
            memcpy(&number, from + i * sizeof number, sizeof number);
            to[i] = (float)number;
        }
        break;
    default:
        memcpy(to, from, count * sizeof *to);
    }
}

#ifdef __x86_64__
/* An e4m3 number that is moved into float16's bits has 1/256 of its value, and the processor widens
 * float16 several times faster than the loops above. Returns how many numbers it has converted. */
__attribute__((target("avx2,f16c"))) static size_t widen_e4m3_quickly(const uint8_t *from,
                                                                      float *to, size_t count) {
    size_t done = 0;
    for (; count - done >= 16; done += 16) {
        __m256i codes = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(from + done)));
        __m256i size = _mm256_set1_epi16(0x3f80), shifted = _mm256_slli_epi16(codes, 7);
        __m256i nan = _mm256_cmpeq_epi16(_mm256_and_si256(shifted, size), size);
        __m256i halves =
            _mm256_or_si256(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted), nan);
        __m256 low = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
        __m256 high = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
        _mm256_storeu_ps(to + done, _mm256_mul_ps(low, _mm256_set1_ps(256)));
        _mm256_storeu_ps(to + done + 8, _mm256_mul_ps(high, _mm256_set1_ps(256)));
    }
    return done;
}
#endif

void convert_widen(unsigned dtype, const uint8_t *from, float *to, size_t count) {
    size_t done = 0;
#ifdef __x86_64__
    /* Every processor with AVX2 has F16C. */
    if (dtype == DTYPE_E4M3 && __builtin_cpu_supports("avx2"))
        done = widen_e4m3_quickly(from, to, count);
#endif
    widen(dtype, from + done, to + done, count - done);
}

VECTORIZED void convert_narrow(unsigned dtype, const float *restrict from, uint8_t *restrict to,
                               size_t count) {
    switch (dtype) {
    case DTYPE_FLOAT16:
        narrow_all(float16, from, to, count);
        break;
    case DTYPE_E4M3:
        narrow_all(e4m3, from, to, count);
        break;
    case DTYPE_E5M2:
        narrow_all(e5m2, from, to, count);
        break;
    case DTYPE_E4M3_FNUZ:
        narrow_all(e4m3_fnuz, from, to, count);
        break;
    case DTYPE_E5M2_FNUZ:
        narrow_all(e5m2_fnuz, from, to, count);
        break;
    case DTYPE_E8M0:
        for (size_t i = 0; i < count; i++)
            store(to, i, 8, narrow_e8m0(bits_of(from[i])));
        break;
    case DTYPE_BFLOAT16:
        for (size_t i = 0; i < count; i++)
            store(to, i, 16, narrow_bfloat16(bits_of(from[i])));
        break;
    case DTYPE_FLOAT64:
        for (size_t i = 0; i < count; i++) {
            double number = from[i];
            memcpy(to + i * sizeof number, &number, sizeof number);
        }
        break;
    default:
        memcpy(to, from, count * sizeof *from);
    }
}

VECTORIZED void convert_round_to_odd(const uint8_t *restrict from, float *restrict to,
                                     size_t count) {
    for (size_t i = 0; i < count; i++) {
        double number;
        memcpy(&number, from + i * sizeof number, sizeof number);
        float nearest = (float)number;
        uint32_t toward_zero =
            bits_of(nearest) - (__builtin_fabs(nearest) > __builtin_fabs(number));
        to[i] = float_of(toward_zero | (nearest != number));
    }
}

VECTORIZED void convert_widen_pairs(const uint8_t *restrict from, float *restrict to,
                                    size_t bytes) {
    for (size_t i = 0; i < bytes; i++) {
        to[2 * i] = widen_one(e2m1, from[i] & 0xfu);
        to[2 * i + 1] = widen_one(e2m1, from[i] >> 4u);
    }
}

VECTORIZED void convert_scale(float *numbers, size_t count, float factor) {
    for (size_t i = 0; i < count; i++)
        numbers[i] *= factor;
}
