#include "daemon/job/verification.h"

#include "common/base/pool.h"

#define RUN_MAX (4 * MIB)

enum {
    MAX_THREADS = 64
};

static void mark_covered(const struct layout *wanted, const vec_u64 *pieces, uint64_t block_size,
                         bool *covered) {
    for (size_t at = 0; at < pieces->count;) {
        const uint64_t *piece = pieces->at + at;
        at += PIECE_HEAD_WORDS + piece[PIECE_DIMS] * PIECE_AXIS_WORDS;
        uint64_t bytes = piece[PIECE_DIMS] ? 0 : layout_shard_bytes(wanted, piece[PIECE_SHARD]);
        uint64_t end = (piece[PIECE_OFFSET] + bytes) / block_size;
        for (uint64_t block = divide_up(piece[PIECE_OFFSET], block_size); block < end; block++)
            covered[block] = true;
    }
}

bool rank_checks_assign(struct rank_checks *checks, struct checked_blocks blocks,
                        const struct layout *wanted, const vec_u64 *pieces) {
    uint64_t block_size = blocks.index->block_size, count = divide_up(blocks.size, block_size);
    bool *covered = new_array(count, sizeof *covered);
    if (!*blocks.assigned)
        *blocks.assigned = new_array(count, sizeof **blocks.assigned);
    bool *assigned = *blocks.assigned;
    bool ok = covered && assigned;
    if (ok)
        mark_covered(wanted, pieces, block_size, covered);
    for (size_t i = 0; ok && i < blocks.segments->count; i++) {
        const struct segment *segment = &blocks.segments->at[i];
        bool has_checksums = segment->file < blocks.index->files.count &&
                             blocks.index->files.at[segment->file].checksums;
        for (uint64_t at = 0; ok && has_checksums && at + block_size <= segment->size;
             at += block_size) {
            uint64_t block = (segment->stream_offset + at) / block_size;
            if (!covered[block] || assigned[block] || block >= NO_INDEX)
                continue;
            ok = assigned[block] =
                vec_push(&checks->blocks, (uint32_t)block) &&
                vec_push(&checks->origins,
                         (struct block_origin){segment->file, segment->file_offset + at});
        }
    }
    free(covered);
    return ok;
}

int rank_checks_compare(struct rank_checks *checks, const struct reader *reader,
                        const Pb__Progress *progress, struct error *err) {
    uint64_t end = progress->done / reader->checkpoint_index->block_size;
    for (size_t next = 0;
         checks->compared < checks->blocks.count && checks->blocks.at[checks->compared] < end;
         next++, checks->compared++) {
        if (next == progress->n_checksums ||
            progress->checksums[next] >> 32 != checks->blocks.at[checks->compared])
            return error_set(err, -EPROTO, "a copy has left a block unchecked");
        struct block_origin origin = checks->origins.at[checks->compared];
        if (reader_compare(reader, origin.file, origin.offset, (uint32_t)progress->checksums[next],
                           err) < 0)
            return error_code(err);
    }
    return 0;
}

void rank_checks_free(struct rank_checks *checks) {
    vec_free(&checks->blocks);
    vec_free(&checks->origins);
}

/* Appends the runs of unassigned blocks, each of at most about RUN_MAX bytes. */
static bool list_unassigned(struct checked_blocks blocks, vec_segments *runs) {
    uint64_t block_size = blocks.index->block_size;
    const bool *assigned = *blocks.assigned;
    for (size_t i = 0; i < blocks.segments->count; i++) {
        const struct segment *segment = &blocks.segments->at[i];
        bool in_run = false;
        for (uint64_t at = 0; at < segment->size; at += block_size) {
            struct segment block = {segment->file, segment->file_offset + at,
                                    segment->stream_offset + at,
                                    MIN(block_size, segment->size - at)};
            if (assigned && assigned[block.stream_offset / block_size])
                in_run = false;
            else if (in_run && vec_last(runs)->size < RUN_MAX)
                vec_last(runs)->size += block.size;
            else if (!(in_run = vec_push(runs, block)))
                return false;
        }
    }
    return true;
}

/* What the threads of verify_unassigned() share. */
struct verification {
    const struct reader *reader;
    const uint8_t *data;
    vec_segments runs;
    atomic_size_t next_run;
    atomic_bool failed;
    struct error error; /* set by the thread that has failed first */
};

struct verifier {
    struct task task;
    struct verification *verification;
};

static void verify_runs(struct task *task) {
    struct verification *all = CONTAINER_OF(task, struct verifier, task)->verification;
    for (size_t i; !all->failed && (i = all->next_run++) < all->runs.count;) {
        const struct segment *run = &all->runs.at[i];
        struct error err;
        if (reader_check(all->reader, run->file, run->file_offset,
                         (struct span){all->data + run->stream_offset, run->size}, &err) < 0 &&
            !atomic_exchange(&all->failed, true))
            all->error = err;
    }
}

int verify_unassigned(struct checked_blocks blocks, const uint8_t *data,
                      const struct reader *reader, unsigned threads, struct error *err) {
    struct verification all = {.reader = reader, .data = data};
    if (!list_unassigned(blocks, &all.runs)) {
        vec_free(&all.runs);
        return error_memory(err);
    }
    struct verifier verifiers[MAX_THREADS];
    size_t count = MIN(MIN(threads, MAX_THREADS), all.runs.count);
    struct pool *pool = count > 1 ? pool_new(MAX_THREADS) : NULL;
    for (size_t i = 1; pool && i < count; i++) {
        verifiers[i] = (struct verifier){.task.run = verify_runs, .verification = &all};
        pool_submit(pool, &verifiers[i].task);
    }
    verifiers[0].verification = &all;
    verify_runs(&verifiers[0].task);
    pool_free(pool);
    vec_free(&all.runs);
    return all.failed ? error_copy(err, &all.error) : 0;
}
