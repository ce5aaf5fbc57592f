#include "client/lib/watch.h"

#include "client/lib/sample.h"
#include "client/lib/state_wire.h"
#include "common/cuda/pins.h"

int watch_start(struct watch *watch, const dcp_state *state, struct error *err) {
    watch->state = state;
    watch->starts.count = 0;
    if (!vec_reserve(&watch->starts, state->held.count))
        return error_memory(err);
    struct shard_memory memory;
    uint64_t total = 0;
    for (size_t shard = 0; shard < state->held.count; shard++) {
        uint64_t size =
            state_shard_memory(state, shard, &memory) ? sample_size(sample_to_watch(&memory)) : 0;
        if (total % PIN_PIECE + size > PIN_PIECE)
            total = round_up(total, PIN_PIECE);
        watch->starts.at[watch->starts.count++] = total;
        total += size;
    }
    if (!watch->samples || watch->samples->size < total) {
        mapping_unref(watch->samples);
        if (!(watch->samples = mapping_new_private(round_up(total + 1, MIB))))
            return error_memory(err);
    }
    for (size_t shard = 0; shard < state->held.count; shard++)
        if (state->held.at[shard].memory == DCP_HOST && state_shard_memory(state, shard, &memory))
            sample_gather(sample_to_watch(&memory), watch->samples->data + watch->starts.at[shard]);
    return 0;
}

static int compare_pieces(const void *left, const void *right) {
    return COMPARE(((const struct watched_piece *)left)->offset,
                   ((const struct watched_piece *)right)->offset);
}

int watch_locate(struct watch *watch, struct span pieces, struct error *err) {
    watch->pieces.count = watch->next_piece = watch->checked = 0;
    uint64_t words[PIECE_HEAD_WORDS];
    for (size_t at = 0; at + sizeof words <= pieces.size; at += sizeof words) {
        memcpy(words, pieces.data + at, sizeof words);
        if (words[PIECE_DIMS])
            return error_set(err, -EBADMSG, "dcpd asked for a part of a shard to be saved");
        struct watched_piece piece = {words[PIECE_OFFSET],
                                      layout_shard_bytes(&watch->state->layout, words[PIECE_SHARD]),
                                      (uint32_t)words[PIECE_SHARD]};
        if (!vec_push(&watch->pieces, piece))
            return error_memory(err);
    }
    if (watch->pieces.count)
        qsort(watch->pieces.at, watch->pieces.count, sizeof *watch->pieces.at, compare_pieces);
    return 0;
}

/* The part of the stream that is being checked. */
struct window {
    uint64_t begin, end, ring_size;
    const uint8_t *ring;
};

static bool run_has_arrived(struct window window, uint64_t offset, struct span expected) {
    uint64_t end = MIN(offset + expected.size, window.end);
    for (uint64_t at = MAX(offset, window.begin), size; at < end; at += size) {
        size = MIN(end - at, window.ring_size - at % window.ring_size);
        if (memcmp(window.ring + at % window.ring_size, expected.data + (at - offset), size) != 0)
            return false;
    }
    return true;
}

static int compare_with_shard(void *expected, const struct rows *rows) {
    for (uint64_t i = 0; i < rows->count; i++)
        if (memcmp((const uint8_t *)expected + rows->stream + i * rows->stream_pitch,
                   (const void *)(uintptr_t)(rows->address + i * (uint64_t)rows->address_pitch),
                   rows->width) != 0)
            return -1;
    return 0;
}

static bool is_unchanged(const struct watch *watch, struct watched_piece piece,
                         struct window window) {
    struct shard_memory memory;
    state_shard_memory(watch->state, piece.shard, &memory);
    struct sample sample = sample_to_watch(&memory);
    uint8_t *expected = watch->samples->data + watch->starts.at[piece.shard];
    uint64_t width = sample.run_length * memory.element_size;
    for (uint64_t run = 0; run < sample.runs; run++)
        if (!run_has_arrived(window,
                             piece.offset + sample_run_start(sample, run) * memory.element_size,
                             (struct span){expected + run * width, width}))
            return false;
    /* On the host an update is about as quick as the copy, and may overtake it only between two
     * runs. Then the shard itself shows the change. */
    return piece.offset + piece.size > window.end ||
           watch->state->held.at[piece.shard].memory != DCP_HOST ||
           sample_walk(sample, compare_with_shard, expected) == 0;
}

int watch_check(struct watch *watch, uint64_t done, const uint8_t *ring, uint64_t ring_size,
                struct error *err) {
    const struct layout *layout = &watch->state->layout;
    for (; done > watch->checked && watch->next_piece < watch->pieces.count; watch->next_piece++) {
        struct watched_piece piece = watch->pieces.at[watch->next_piece];
        if (piece.offset < done &&
            !is_unchanged(watch, piece, (struct window){watch->checked, done, ring_size, ring}))
            return watch_fail(show_name(layout, layout->shards.at[piece.shard].leaf).text, err);
        if (piece.offset + piece.size > done)
            break;
    }
    watch->checked = MAX(watch->checked, done);
    return 0;
}

int watch_fail(const char *name, struct error *err) {
    return error_set(err, -ETXTBSY,
                     "'%s' changed before the lazy save had copied it, so that save was given up; "
                     "wait until a save is staged before such a change, or do not make it lazy",
                     name);
}

void watch_free(struct watch *watch) {
    mapping_unref(watch->samples);
    vec_free(&watch->starts);
    vec_free(&watch->pieces);
}
