/* Reading the header of one safetensors file. */
#pragma once

#include "common/store/store.h"
#include "common/tensor/box.h"

/* The pointers are valid during one visit. */
struct safetensor {
    struct span name;
    unsigned dtype;
    struct box box;
    bool sharded;    /* the file gives the box's offset, as PyTorch's writer does */
    uint64_t offset; /* from the start of the file */
};

typedef int visit_safetensor(void *context, const struct safetensor *tensor, struct error *err);

/* `start` holds the length and the header of a file of `size` bytes. */
int safetensors_parse(struct span start, uint64_t size, visit_safetensor *visit, void *context,
                      struct error *err);

/* Blocks. Errors name the file. */
int safetensors_read(struct store *store, const char *name, uint64_t *size, visit_safetensor *visit,
                     void *context, struct error *err);
