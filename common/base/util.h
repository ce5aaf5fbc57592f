/* Small things that every module uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h> /* MIN, MAX */
#include <sys/queue.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8,
               "dcpd needs a 64-bit little-endian machine");

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define NO_INDEX UINT32_MAX

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* Iterates while the body may remove the current element. */
#define TAILQ_FOREACH_SAFE(item, head, field, next)                                      \
    for ((item) = TAILQ_FIRST(head); (item) && ((next) = TAILQ_NEXT(item, field), true); \
         (item) = (next))

/* Borrowed bytes. */
struct span {
    const uint8_t *data;
    size_t size;
};

static inline struct span span_of(const char *text) {
    return (struct span){(const uint8_t *)text, strlen(text)};
}

static inline int span_compare(struct span a, struct span b) {
    int order = a.size && b.size ? memcmp(a.data, b.data, MIN(a.size, b.size)) : 0;
    return order ? order : COMPARE(a.size, b.size);
}

static inline bool span_equal(struct span a, struct span b) {
    return a.size == b.size && span_compare(a, b) == 0;
}

static inline bool span_starts_with(struct span whole, struct span start) {
    return whole.size >= start.size && span_equal((struct span){whole.data, start.size}, start);
}

static inline struct span span_from(struct span whole, size_t start) {
    return (struct span){whole.data + start, whole.size - start};
}

static inline bool span_ends_with(struct span whole, const char *end) {
    size_t size = strlen(end);
    return whole.size >= size && span_equal(span_from(whole, whole.size - size), span_of(end));
}

static inline uint64_t divide_up(uint64_t n, uint64_t unit) {
    return n / unit + (n % unit != 0);
}

static inline uint64_t round_up(uint64_t n, uint64_t unit) {
    return divide_up(n, unit) * unit;
}

static inline uint64_t round_down(uint64_t n, uint64_t unit) {
    return n - n % unit;
}

/* Asks for huge pages, because a large job's arrays cost more in page faults and TLB misses than in
 * the work on them. */
static inline void *prefer_huge_pages(void *memory, size_t size) {
    if (memory && size >= 4 * MIB)
        madvise((uint8_t *)memory - (uintptr_t)memory % (4 * KIB),
                size + (uintptr_t)memory % (4 * KIB), MADV_HUGEPAGE);
    return memory;
}

/* Returns a zeroed array. NULL always means that memory has run out, even for a count of 0. */
static inline void *new_array(size_t count, size_t size) {
    return prefer_huge_pages(calloc(count ? count : 1, size), count * size);
}
