#include "common/copy/kernel.h"

#include <stdatomic.h>
#include <string.h>

#include "common/copy/crc.h"

#ifdef __x86_64__
#include <immintrin.h>

enum {
    LINE = 64,
    PAGE = 4096,
    /* Intel's prefetch stops at the end of a page, so several pages are read side by side. On AMD's
     * cores that takes up to twice as long as reading in order. */
    PAGES = 4,
    SHORTEST = 1024, /* below this, partial lines cost more than the caches do */
};

static inline __attribute__((always_inline)) void copy_lines(char *to, const char *from,
                                                             size_t size, bool in_order,
                                                             void (*line)(char *, const char *)) {
    size_t head = size < SHORTEST ? size : -(uintptr_t)to % LINE, done = head;
    memcpy(to, from, head);
    for (; !in_order && size - done >= (size_t)PAGES * PAGE; done += (size_t)PAGES * PAGE) {
        for (size_t at = done; at < done + PAGE; at += (size_t)2 * LINE) {
            for (size_t page = 0; page < (size_t)PAGES * PAGE; page += PAGE) {
                line(to + at + page, from + at + page);
                line(to + at + page + LINE, from + at + page + LINE);
            }
        }
    }
    for (; size - done >= LINE; done += LINE)
        line(to + done, from + done);
    memcpy(to + done, from + done, size - done);
}

__attribute__((target("avx512f"))) static inline void line_avx512(char *to, const char *from) {
    _mm512_stream_si512((__m512i *)to, _mm512_loadu_si512(from));
}

__attribute__((target("avx512f"))) static void copy_avx512(void *to, const void *from,
                                                           size_t size) {
    copy_lines(to, from, size, false, line_avx512);
}

__attribute__((target("avx2"))) static inline void line_avx2(char *to, const char *from) {
    __m256i low = _mm256_loadu_si256((const __m256i *)from);
    __m256i high = _mm256_loadu_si256((const __m256i *)from + 1);
    _mm256_stream_si256((__m256i *)to, low);
    _mm256_stream_si256((__m256i *)to + 1, high);
}

__attribute__((target("avx2"))) static void copy_avx2(void *to, const void *from, size_t size) {
    copy_lines(to, from, size, false, line_avx2);
}

__attribute__((target("avx2"))) static void copy_in_order(void *to, const void *from, size_t size) {
    copy_lines(to, from, size, true, line_avx2);
}

__attribute__((target("avx2"))) static inline uint64_t
copy_and_checksum_line(char *to, const char *from, uint64_t crc) {
    _Alignas(__m256i) uint64_t words[LINE / 8];
    __m256i low = _mm256_loadu_si256((const __m256i *)from);
    __m256i high = _mm256_loadu_si256((const __m256i *)from + 1);
    /* The empty asm statements keep the compiler from reading the source again, and from taking the
     * vectors apart. */
    __asm__("" : "+x"(low), "+x"(high));
    _mm256_stream_si256((__m256i *)to, low);
    _mm256_stream_si256((__m256i *)to + 1, high);
    _mm256_store_si256((__m256i *)words, low);
    _mm256_store_si256((__m256i *)words + 1, high);
    __asm__("" : "+m"(words));
#pragma GCC unroll 8
    for (size_t i = 0; i < COUNT_OF(words); i++)
        crc = _mm_crc32_u64(crc, words[i]);
    return crc;
}

/* `size` is less than four cache lines. */
static uint32_t copy_and_checksum_short(char *to, const char *from, size_t size, uint32_t crc) {
    uint8_t steady[4 * LINE];
    memcpy(steady, from, size);
    memcpy(to, steady, size);
    return crc_extend(crc, (struct span){steady, size});
}

/* Processes four quarters side by side, since each step of a CRC waits for the one before it. The
 * CRC then fits into the time that the copy waits for memory. */
__attribute__((target("avx2"))) static uint32_t copy_and_checksum_avx2(void *to, const void *from,
                                                                       size_t size) {
    size_t head = MIN(size, -(uintptr_t)to % LINE), quarter = round_down((size - head) / 4, LINE);
    uint64_t a = copy_and_checksum_short(to, from, head, UINT32_MAX), b = 0, c = 0, d = 0;
    char *out = (char *)to + head;
    const char *in = (const char *)from + head;
    for (const char *end = in + quarter; in < end; in += LINE, out += LINE) {
        a = copy_and_checksum_line(out, in, a);
        b = copy_and_checksum_line(out + quarter, in + quarter, b);
        c = copy_and_checksum_line(out + 2 * quarter, in + 2 * quarter, c);
        d = copy_and_checksum_line(out + 3 * quarter, in + 3 * quarter, d);
    }
    uint32_t crc = crc_skip((uint32_t)a, quarter) ^ (uint32_t)b;
    crc = crc_skip(crc, quarter) ^ (uint32_t)c;
    crc = crc_skip(crc, quarter) ^ (uint32_t)d;
    return ~copy_and_checksum_short(out + 3 * quarter, in + 3 * quarter, size - head - 4 * quarter,
                                    crc);
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f");
}

static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2");
}

static bool is_amd(void) {
    return has_avx2() && __builtin_cpu_is("amd");
}
#endif

/* Arm cores notice long runs of stores and stream them by themselves. */
static void copy_portable(void *to, const void *from, size_t size) {
    memcpy(to, from, size);
}

static bool always(void) {
    return true;
}

const struct copy_kernel copy_kernels[] = {
#ifdef __x86_64__
    {"avx2 in order", is_amd, copy_in_order, copy_and_checksum_avx2},
    {"avx512", has_avx512, copy_avx512, copy_and_checksum_avx2},
    {"avx2", has_avx2, copy_avx2, copy_and_checksum_avx2},
#endif
    {"portable", always, copy_portable, NULL},
    {NULL, NULL, NULL, NULL},
};

const struct copy_kernel *copy_kernel_best(void) {
    const struct copy_kernel *kernel = copy_kernels;
    while (kernel[1].name && !kernel->usable())
        kernel++;
    return kernel;
}

void copy_fence(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
    atomic_thread_fence(memory_order_release);
}
