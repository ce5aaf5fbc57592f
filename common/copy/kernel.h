/* Copy routines that bypass the caches, for bulk data that will not be read again soon. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct copy_kernel {
    const char *name;
    bool (*usable)(void);
    void (*copy)(void *to, const void *from, size_t size);
    /* Copies, and returns the CRC32C of the bytes that it has stored, even if the source was
     * changing. May be NULL. */
    uint32_t (*copy_with_checksum)(void *to, const void *from, size_t size);
};

/* The kernels, best first, up to one without a name. The last named kernel works everywhere. */
extern const struct copy_kernel copy_kernels[];

const struct copy_kernel *copy_kernel_best(void);

/* A thread must call this after its copies, before it reports that they are done. */
void copy_fence(void);
