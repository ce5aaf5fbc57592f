/* Putting one stretch of an exported file together, as a load into that stretch's memory. */
#pragma once

#include "common/export/output.h"
#include "common/plan/load_plan.h"
#include "common/repo/reader.h"

/* One thread's. It may not move. */
struct window {
    const struct output *output;
    uint8_t *data, *chunk;
    struct load_plan plan;
    struct reader reader;
};

/* False if memory runs out. Needs window_free() even then. */
bool window_init(struct window *window, const struct output *output, size_t size);

/* Leaves the file's bytes from `begin` to `end` in `data`. `begin` is on a page. Blocks. */
int window_fill(struct window *window, const struct output_file *file, uint64_t begin, uint64_t end,
                struct error *err);

void window_free(struct window *window);
