/* The stretches of files that nodes may read together. */
#pragma once

#include "common/base/vec.h"
#include "proto/job.pb-c.h"

/* As the words of a Stretches message. */
struct stretch {
    uint64_t file, fingerprint, begin, end;
};

enum {
    STRETCH_WORDS = sizeof(struct stretch) / sizeof(uint64_t),
    MAX_RELAY = 64, /* nodes; a parcel has at least a block from each */
};

static inline size_t stretch_count(const Pb__Stretches *message) {
    return message ? message->n_words / STRETCH_WORDS : 0;
}

static inline struct stretch stretch_at(const Pb__Stretches *message, size_t index) {
    const uint64_t *words = message->words + index * STRETCH_WORDS;
    return (struct stretch){words[0], words[1], words[2], words[3]};
}

static inline bool stretch_add(vec_u64 *words, struct stretch stretch) {
    uint64_t more[] = {stretch.file, stretch.fingerprint, stretch.begin, stretch.end};
    return vec_append(words, more, COUNT_OF(more));
}
