#include "client/lib/state/change_check.h"

#include "client/lib/state/sample.h"
#include "client/lib/state/wire.h"
#include "common/cuda/pins.h"

int change_check_start(struct change_check *change_check, const dcp_state *state,
                       struct error *err) {
    change_check->state = state;
    change_check->starts.count = 0;
    if (!vec_reserve(&change_check->starts, state->held.count))
        return error_memory(err);
    struct shard_memory memory;
    uint64_t total = 0;
    for (size_t shard = 0; shard < state->held.count; shard++) {
        uint64_t size = state_shard_memory(state, shard, &memory)
                            ? sample_size(sample_for_changes(&memory))
                            : 0;
        if (total % PIN_PIECE + size > PIN_PIECE)
            total = round_up(total, PIN_PIECE);
        change_check->starts.at[change_check->starts.count++] = total;
        total += size;
    }
    if (!change_check->samples || change_check->samples->size < total) {
        mapping_unref(change_check->samples);
        if (!(change_check->samples = mapping_new_private(round_up(total + 1, MIB))))
            return error_memory(err);
    }
    for (size_t shard = 0; shard < state->held.count; shard++)
        if (state->held.at[shard].memory == DCP_HOST && state_shard_memory(state, shard, &memory))
            sample_gather(sample_for_changes(&memory),
                          change_check->samples->data + change_check->starts.at[shard]);
    return 0;
}

static int compare_pieces(const void *left, const void *right) {
    return COMPARE(((const struct checked_piece *)left)->offset,
                   ((const struct checked_piece *)right)->offset);
}

int change_check_locate(struct change_check *change_check, struct span pieces, struct error *err) {
    change_check->pieces.count = change_check->next_piece = change_check->checked = 0;
    uint64_t words[PIECE_HEAD_WORDS];
    for (size_t at = 0; at + sizeof words <= pieces.size; at += sizeof words) {
        memcpy(words, pieces.data + at, sizeof words);
        if (words[PIECE_DIMS])
            return error_set(err, -EBADMSG, "dcpd asked for a part of a shard to be saved");
        struct checked_piece piece = {
            words[PIECE_OFFSET],
            layout_shard_bytes(&change_check->state->layout, words[PIECE_SHARD]),
            (uint32_t)words[PIECE_SHARD]};
        if (!vec_push(&change_check->pieces, piece))
            return error_memory(err);
    }
    if (change_check->pieces.count)
        qsort(change_check->pieces.at, change_check->pieces.count, sizeof *change_check->pieces.at,
              compare_pieces);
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

static bool is_unchanged(const struct change_check *change_check, struct checked_piece piece,
                         struct window window) {
    struct shard_memory memory;
    state_shard_memory(change_check->state, piece.shard, &memory);
    struct sample sample = sample_for_changes(&memory);
    uint8_t *expected = change_check->samples->data + change_check->starts.at[piece.shard];
    uint64_t width = sample.run_length * memory.element_size;
    for (uint64_t run = 0; run < sample.runs; run++)
        if (!run_has_arrived(window,
                             piece.offset + sample_run_start(sample, run) * memory.element_size,
                             (struct span){expected + run * width, width}))
            return false;
    /* On the host, an update is about as fast as the copy, and may overtake it between two sampled
     * runs only. The staging buffer then shows no change, but the shard itself does. */
    return piece.offset + piece.size > window.end ||
           change_check->state->held.at[piece.shard].memory != DCP_HOST ||
           sample_walk(sample, compare_with_shard, expected) == 0;
}

int change_check_advance(struct change_check *change_check, uint64_t done, const uint8_t *ring,
                         uint64_t ring_size, struct error *err) {
    const struct layout *layout = &change_check->state->layout;
    for (; done > change_check->checked && change_check->next_piece < change_check->pieces.count;
         change_check->next_piece++) {
        struct checked_piece piece = change_check->pieces.at[change_check->next_piece];
        if (piece.offset < done &&
            !is_unchanged(change_check, piece,
                          (struct window){change_check->checked, done, ring_size, ring}))
            return change_check_error(show_name(layout, layout->shards.at[piece.shard].leaf).text,
                                      err);
        if (piece.offset + piece.size > done)
            break;
    }
    change_check->checked = MAX(change_check->checked, done);
    return 0;
}

int change_check_error(const char *name, struct error *err) {
    return error_set(err, -ETXTBSY,
                     "'%s' changed before the lazy save had copied it, so that save was given up; "
                     "wait until a save is staged before such a change, or do not make it lazy",
                     name);
}

void change_check_free(struct change_check *change_check) {
    mapping_unref(change_check->samples);
    vec_free(&change_check->starts);
    vec_free(&change_check->pieces);
}
