/* Assembles one range of an exported file, by loading the checkpoint into that range's memory. */
#pragma once

#include "common/export/output.h"
#include "common/plan/load_plan.h"
#include "common/repo/reader.h"

/* Each thread has its own window. The struct must not be moved. */
struct window {
    const struct output *output;
    uint8_t *data, *chunk;
    struct load_plan plan;
    struct reader reader;
};

/* Returns false if memory runs out, and needs window_free() even then. */
bool window_init(struct window *window, const struct output *output, size_t size);

/* Leaves the file's bytes from `begin` to `end` in `data`. `begin` is on a page. Blocks. */
int window_fill(struct window *window, const struct output_file *file, uint64_t begin, uint64_t end,
                struct error *err);

void window_free(struct window *window);
