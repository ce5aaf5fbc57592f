/* A simulated libcuda.so.1 for tests. It keeps the driver's rules across real processes: device
 * addresses fault when the host touches them, streams run late on threads of their own, and what
 * the driver leaves undefined aborts.
 *
 *   DCPD_SIM_DEVICES  this process's GPUs in ordinal order, such as "1,0"
 *   DCPD_SIM_FOLDER   where violations and a trace of calls are appended. While it holds a file
 *                     "fail-NAME" that call fails, and "poison-NAME" also fails every later one.
 *                     A number in "countdown" fails that call, counting through all processes.
 *                     "exclusive" is the compute mode; "garble" opens handles to the wrong memory;
 *                     "no-waits" drops cuStreamWaitEvent, as if the caller had left it out.
 *                     "mps" says that MPS is on; "capturing" that a graph is being captured.
 *
 * These files of that folder hold a number:
 *   open-us, pin-us-per-mib, copy-us-per-mib   what those calls cost. Without the last, a copy is
 *                                              timed as a week, whatever the machine's load
 *   free-mib, pin-limit-mib, numa-node         the GPU's free memory, the largest pin, and its node
 *   together                                   large pins and copies wait until so many GPUs have
 *                                              begun one, and it is a violation if they do
 * not */
#pragma once

#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>

#include "common/base/util.h"

struct CUctx_st {
    int gpu; /* the same in every process */
    CUstream default_stream;
    atomic_int references;
};

/* Device memory or pinned host memory, as this process sees it. */
struct range {
    uintptr_t address;
    size_t size;
    uint8_t *bytes;
    CUcontext context; /* NULL for host memory */
    int descriptor;
    uint64_t id;
    unsigned opens; /* of an import */
    enum {
        PLAIN,
        MANAGED,
        POOLED,
        RESERVED /* addresses for chunks to be mapped to */
    } kind;
    atomic_uint pending; /* copies that are queued */
    TAILQ_ENTRY(range) link;
};

/* What an IPC handle holds. */
struct handle {
    int pid, descriptor, gpu;
    uint64_t id, size;
};

_Noreturn void violation(const char *what);
void trace(const char *what);
bool is_set(const char *prefix, const char *name);

long number_in(const char *name, long otherwise);

/* Sleeps for the cost that the file gives for each MiB, and returns that in microseconds. */
long pay_for(const char *name, size_t bytes);

/* Waits as the file "together" demands. */
void await_other_gpus(const char *activity, int gpu, size_t bytes);

/* A call that would break a graph's capture in another thread makes this check. */
void check_capture_mode(void);

/* Returns the error with which a call fails before it does anything: not initialised, no context,
 * or an injected error. */
CUresult admit(const char *call, bool needs_context);
#define ADMIT(needs_context)                                \
    do {                                                    \
        CUresult admitted = admit(__func__, needs_context); \
        if (admitted != CUDA_SUCCESS)                       \
            return admitted;                                \
    } while (0)

CUcontext current_context(void);
int ordinal_of(CUcontext context);

/* share_create() makes shared memory with a unique name. share_open() opens it in another process,
 * or returns -1. */
int share_create(size_t size, uint64_t *id);
int share_open(const struct handle *handle);

/* Returns the range that holds all of these bytes, or NULL. */
struct range *range_find(uintptr_t address, size_t size, bool device);

/* Reserves addresses that fault when they are touched. The bytes are mapped elsewhere. */
struct range *range_reserve(size_t size);
void range_release(struct range *range);

/* Whether chunks that this process may access are mapped to all of these bytes. */
bool chunks_cover(uintptr_t address, size_t size);
