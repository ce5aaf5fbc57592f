/* Random states, and the whole path of their bytes to a folder and back, without a daemon. */
#pragma once

#include "common/repo/checkpoint.h"
#include "tests/unit/support.h"

struct test_tensor {
    unsigned dtype, dims;
    uint64_t shape[TEST_DIMS];
};

/* The tensors, and the shards that each rank holds of them. */
struct test_state {
    size_t tensor_count;
    struct test_tensor tensors[6];
    uint32_t world_size;
    struct layout ranks[4];
};

/* Each tensor has up to about this many elements. */
void draw_tensors(struct test_state *state, uint64_t elements);
/* Replaces the shards. With `partial`, some are left out. */
void draw_sharding(struct test_state *state, bool partial);
void test_state_free(struct test_state *state);

struct store *temporary_folder(void);
void remove_folder(struct store *folder);

/* Saves bytes that depend on `salt` and on each element's place, from memory with random
 * strides. */
int save_state(const struct test_state *state, struct store *folder, uint8_t salt);

/* Loads, and returns the salt of the save that it finds. Asserts that every byte is what that save
 * wrote, and that no block was read without need. */
int load_state(const struct test_state *state, struct store *folder);
