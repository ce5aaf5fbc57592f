/* Copies for bulk data that will not be read again soon, and so should bypass the caches. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct copy_kernel {
    const char *name;
    bool (*usable)(void);
    void (*copy)(void *to, const void *from, size_t size);
    /* Also returns the CRC32C of the very bytes that it has stored, even if the source was
     * changing. May be NULL. */
    uint32_t (*copy_summing)(void *to, const void *from, size_t size);
};

/* Best first; the last one with a name is usable everywhere. */
extern const struct copy_kernel copy_kernels[];

const struct copy_kernel *copy_kernel_best(void);

/* Must follow a thread's copies before it tells anyone that they are done. */
void copy_fence(void);
