#include "common/copy/crc.h"

#include <pthread.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define HARDWARE __attribute__((target("sse4.2")))
#define HAS_HARDWARE() __builtin_cpu_supports("sse4.2")
#define STEP_WORD(crc, word) _mm_crc32_u64(crc, word)
#elif defined(__aarch64__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define HARDWARE __attribute__((target("+crc")))
#define HAS_HARDWARE() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define STEP_WORD(crc, word) __crc32cd((uint32_t)(crc), word)
#endif

/* A polynomial has its lowest power in the highest bit. */
#define POLYNOMIAL 0x82f63b78u
#define ONE 0x80000000u
#define PAGE ((size_t)4096)

static struct {
    uint32_t byte[256];
    uint32_t skip[64];          /* the factor for skipping 2^n bytes */
    uint32_t skip_page[4][256]; /* the result of skipping a page, for each byte of a CRC */
} tables;

static uint32_t times_x(uint32_t a) {
    return a >> 1 ^ (a & 1 ? POLYNOMIAL : 0);
}

static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = times_x(b))
        product ^= a & ONE ? b : 0;
    return product;
}

static void fill_tables(void) {
    tables.skip[0] = ONE >> 8;
    for (size_t n = 1; n < COUNT_OF(tables.skip); n++)
        tables.skip[n] = multiply(tables.skip[n - 1], tables.skip[n - 1]);
    for (uint32_t byte = 0; byte < 256; byte++) {
        tables.byte[byte] = multiply(byte, tables.skip[0]);
        for (unsigned place = 0; place < 4; place++)
            tables.skip_page[place][byte] =
                multiply(byte << 8 * place, tables.skip[__builtin_ctzl(PAGE)]);
    }
}

static void need_tables(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
}

uint32_t crc_skip(uint32_t crc, uint64_t size) {
    /* Callers ask for one size again and again, so the last factor is kept. */
    static _Thread_local struct {
        uint64_t size;
        uint32_t factor;
    } last = {0, ONE};
    if (size != last.size) {
        need_tables();
        last.size = size;
        for (last.factor = ONE; size; size &= size - 1)
            last.factor = multiply(last.factor, tables.skip[__builtin_ctzl(size)]);
    }
    return multiply(crc, last.factor);
}

uint32_t crc_extend_portable(uint32_t crc, struct span data) {
    need_tables();
    for (size_t i = 0; i < data.size; i++)
        crc = crc >> 8 ^ tables.byte[(crc ^ data.data[i]) & 0xff];
    return crc;
}

#ifdef HARDWARE
static uint32_t skip_page(uint64_t crc) {
    return tables.skip_page[0][crc & 0xff] ^ tables.skip_page[1][crc >> 8 & 0xff] ^
           tables.skip_page[2][crc >> 16 & 0xff] ^ tables.skip_page[3][crc >> 24 & 0xff];
}

static inline uint64_t word_at(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

/* Each step of a CRC waits for the one before it, so four pages are processed side by side. */
HARDWARE static uint32_t extend_words(uint32_t crc, struct span *data) {
    for (; data->size >= 4 * PAGE; *data = span_from(*data, 4 * PAGE)) {
        uint64_t a = crc, b = 0, c = 0, d = 0;
        for (const uint8_t *at = data->data, *end = at + PAGE; at < end; at += 8) {
            a = STEP_WORD(a, word_at(at));
            b = STEP_WORD(b, word_at(at + PAGE));
            c = STEP_WORD(c, word_at(at + 2 * PAGE));
            d = STEP_WORD(d, word_at(at + 3 * PAGE));
        }
        crc = skip_page(skip_page(skip_page(a) ^ b) ^ c) ^ (uint32_t)d;
    }
    for (; data->size >= 8; *data = span_from(*data, 8))
        crc = (uint32_t)STEP_WORD(crc, word_at(data->data));
    return crc;
}
#endif

uint32_t crc_extend(uint32_t crc, struct span data) {
#ifdef HARDWARE
    need_tables();
    if (HAS_HARDWARE())
        crc = extend_words(crc, &data);
#endif
    return crc_extend_portable(crc, data);
}
