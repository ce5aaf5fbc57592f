#include "common/copy/kernel.h"

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>

enum {
    LINE = 64,
    PAGE = 4096,
    /* Hardware prefetch stops at the end of a page, so several pages are read side by side. */
    PAGES = 4,
    SHORTEST = 1024, /* below this, partial lines cost more than the caches do */
};

static inline __attribute__((always_inline)) void
copy_lines(char *to, const char *from, size_t size, void (*line)(char *, const char *)) {
    size_t head = size < SHORTEST ? size : -(uintptr_t)to % LINE, done = head;
    memcpy(to, from, head);
    for (; size - done >= (size_t)PAGES * PAGE; done += (size_t)PAGES * PAGE) {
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
    copy_lines(to, from, size, line_avx512);
}

__attribute__((target("avx2"))) static inline void line_avx2(char *to, const char *from) {
    __m256i low = _mm256_loadu_si256((const __m256i *)from);
    __m256i high = _mm256_loadu_si256((const __m256i *)from + 1);
    _mm256_stream_si256((__m256i *)to, low);
    _mm256_stream_si256((__m256i *)to + 1, high);
}

__attribute__((target("avx2"))) static void copy_avx2(void *to, const void *from, size_t size) {
    copy_lines(to, from, size, line_avx2);
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f");
}

static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2");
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
    {"avx512", has_avx512, copy_avx512},
    {"avx2", has_avx2, copy_avx2},
#endif
    {"portable", always, copy_portable},
    {NULL, NULL, NULL},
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
