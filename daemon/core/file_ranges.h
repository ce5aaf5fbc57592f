/* The ranges of files that nodes may read together. */
#pragma once

#include "common/base/vec.h"
#include "proto/job.pb-c.h"

/* One range, with its fields in the order of the words of a FileRanges message. */
struct file_range {
    uint64_t file, fingerprint, begin, end;
};

enum {
    RANGE_WORDS = sizeof(struct file_range) / sizeof(uint64_t),
    MAX_RELAY = 64, /* nodes; a batch has at least a block from each */
};

static inline size_t file_range_count(const Pb__FileRanges *message) {
    return message ? message->n_words / RANGE_WORDS : 0;
}

static inline struct file_range file_range_at(const Pb__FileRanges *message, size_t index) {
    const uint64_t *words = message->words + index * RANGE_WORDS;
    return (struct file_range){words[0], words[1], words[2], words[3]};
}

static inline bool file_range_add(vec_u64 *words, struct file_range range) {
    uint64_t more[] = {range.file, range.fingerprint, range.begin, range.end};
    return vec_append(words, more, COUNT_OF(more));
}
