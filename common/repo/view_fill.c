#include "common/repo/view_fill.h"

#include "common/copy/convert.h"

/* How many numbers are converted at a time. They stay in the L1 cache through every pass. */
enum {
    TILE = 2048
};

static uint64_t stored_bytes(const struct view *view, uint64_t count) {
    return view->kind == VIEW_MXFP4 ? count / 2 : count * dtype_get(view->from)->size;
}

struct byte_range view_data_range(const struct view *view, uint64_t first, uint64_t count) {
    return (struct byte_range){view->offset + stored_bytes(view, first),
                               view->offset + stored_bytes(view, first + count)};
}

/* Returns the index of a row's first scale. Rows are counted through all matrices. */
static uint64_t first_scale(const struct view *view, uint64_t row) {
    uint64_t band = row / view->rows * divide_up(view->rows, view->block_rows) +
                    row % view->rows / view->block_rows;
    return band * divide_up(view->columns, view->block_columns);
}

struct byte_range view_scale_range(const struct view *view, uint64_t first, uint64_t count) {
    uint64_t size = dtype_get(view->scale_type)->size;
    uint64_t begin = first_scale(view, first / view->columns);
    uint64_t end = first_scale(view, (first + count - 1) / view->columns) +
                   divide_up(view->columns, view->block_columns);
    return (struct byte_range){view->scale_offset + begin * size, view->scale_offset + end * size};
}

static void apply_scale(const struct view *view, const uint8_t *scale, float *numbers,
                        size_t count) {
    float factor;
    if (view->kind == VIEW_MXFP4) {
        /* 2^128 does not fit a float, so multiply by 2 and then by 2^127. */
        if (*scale == UINT8_MAX)
            convert_scale(numbers, count, 2);
        convert_widen(DTYPE_E8M0, &(uint8_t){MIN(*scale, UINT8_MAX - 1)}, &factor, 1);
    } else if (view->scale_type == DTYPE_FLOAT32) {
        memcpy(&factor, scale, sizeof factor);
    } else {
        convert_widen(view->scale_type, scale, &factor, 1);
    }
    convert_scale(numbers, count, factor);
}

/* `scales` start with the scale numbered `base`. */
static void apply_scales(const struct view *view, uint64_t first, float *numbers, size_t count,
                         const uint8_t *scales, uint64_t base) {
    size_t size = dtype_get(view->scale_type)->size;
    while (count) {
        uint64_t column = first % view->columns, in_row = MIN(count, view->columns - column);
        const uint8_t *scale =
            scales +
            (first_scale(view, first / view->columns) - base + column / view->block_columns) * size;
        first += in_row;
        count -= in_row;
        for (uint64_t run = view->block_columns - column % view->block_columns; in_row;
             in_row -= run, numbers += run, run = view->block_columns, scale += size) {
            run = MIN(run, in_row);
            apply_scale(view, scale, numbers, run);
        }
    }
}

void view_fill(const struct view *view, uint64_t first, uint64_t count, const uint8_t *stored,
               const uint8_t *scales, uint8_t *out) {
    size_t width = dtype_get(view->to)->size;
    /* PyTorch 2.16 rounds only once in these casts. */
    bool rounds_once = !scales && view->from == DTYPE_FLOAT64 && view->to != DTYPE_FLOAT32 &&
                       view->to != DTYPE_E8M0;
    uint64_t base = scales ? first_scale(view, first / view->columns) : 0;
    for (uint64_t done = 0; done < count; done += TILE) {
        _Alignas(64) float numbers[TILE];
        size_t part = MIN(count - done, TILE);
        if (view->kind == VIEW_MXFP4)
            convert_widen_pairs(stored + stored_bytes(view, done), numbers, part / 2);
        else if (rounds_once)
            convert_round_to_odd(stored + stored_bytes(view, done), numbers, part);
        else
            convert_widen(view->from, stored + stored_bytes(view, done), numbers, part);
        if (scales)
            apply_scales(view, first + done, numbers, part, scales, base);
        if (view->through && view->through != view->to &&
            dtype_get(view->through)->size < sizeof(float)) {
            uint8_t rounded[TILE * sizeof(uint16_t)];
            convert_narrow(view->through, numbers, rounded, part);
            convert_widen(view->through, rounded, numbers, part);
        }
        convert_narrow(view->to, numbers, out + done * width, part);
    }
}
