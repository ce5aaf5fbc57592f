/* Through the linker's --wrap, these functions intercept the allocations of dcpd's own code and of
 * protobuf-c. Shared libraries' allocations are not intercepted. */
#include <errno.h>
#include <stddef.h>
#include <stdio.h>

#include <sanitizer/common_interface_defs.h>

#include "tests/rig/trap.h"

static bool fails(void) {
    if (!trap_strikes("allocate"))
        return false;
#ifdef __SANITIZE_ADDRESS__
    fputs("rig: this allocation fails\n", stderr);
    __sanitizer_print_stack_trace();
#endif
    errno = ENOMEM;
    return true;
}

#define WRAP(name, parameters, arguments)                \
    void *__real_##name parameters;                      \
    void *__wrap_##name parameters {                     \
        return fails() ? NULL : __real_##name arguments; \
    }

WRAP(malloc, (size_t size), (size))
WRAP(calloc, (size_t count, size_t size), (count, size))
WRAP(reallocarray, (void *old, size_t count, size_t size), (old, count, size))
WRAP(aligned_alloc, (size_t alignment, size_t size), (alignment, size))
WRAP(strdup, (const char *text), (text))
WRAP(strndup, (const char *text, size_t most), (text, most))

int __real_thread_start(void *thread, void *(*run)(void *), void *argument);

int __wrap_thread_start(void *thread, void *(*run)(void *), void *argument) {
    return fails() ? -EAGAIN : __real_thread_start(thread, run, argument);
}
