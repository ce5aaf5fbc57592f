#include <stdio.h>

#include "common/plan/save_plan.h"
#include "dcp.h"
#include "tests/unit/support.h"

static void hold_whole(struct layout *layout, const char *name, unsigned type, uint64_t length,
                       uint32_t rank) {
    unsigned dims = type < LEAF_VALUE;
    uint32_t leaf = add_leaf(layout, name, type, dims, &length);
    MUST(layout_add_shard(layout, leaf, rank, (uint64_t[]){0}, &length, &err));
}

START_TEST(replicas_are_written_once_and_spread_evenly) {
    enum {
        RANKS = 4,
        TENSORS = 40
    };
    seed(_i);
    struct layout layout = {0};
    uint64_t total = 0, largest = 0, written[RANKS] = {0};
    for (int t = 0; t < TENSORS; t++) {
        char name[16];
        snprintf(name, sizeof name, "t%d", t);
        uint64_t bytes = 100 * KIB + draw(4 * MIB);
        total += bytes;
        largest = MAX(largest, bytes);
        for (uint32_t rank = 0; rank < RANKS; rank++)
            hold_whole(&layout, name, DCP_UINT8, bytes, rank);
    }
    /* A rank with more bytes of its own writes fewer of the replicated ones. */
    hold_whole(&layout, "own", DCP_UINT8, 10 * MIB, 2);
    struct save_plan plan = {0};
    MUST(save_plan_build(&plan, &layout, RANKS, &err));
    struct stored_list stored = {0};
    MUST(stored_list_build(&stored, &plan, &layout, &err));
    ck_assert_uint_eq(stored.layout.shards.count, TENSORS + 1);
    stored_list_free(&stored);
    for (size_t i = 0; i < plan.files.count; i++)
        written[plan.files.at[i].rank] += plan.files.at[i].data_size;
    ck_assert_uint_eq(written[0] + written[1] + written[2] + written[3], total + 10 * MIB);
    for (int rank = 1; rank < RANKS; rank++)
        ck_assert_uint_le(MAX(written[0], written[rank]) - MIN(written[0], written[rank]),
                          largest / 4);
    save_plan_free(&plan);
    layout_free(&layout);
}
END_TEST

START_TEST(values_and_small_tensors_come_from_the_lowest_rank) {
    struct layout layout = {0};
    for (uint32_t rank = 3; rank >= 1; rank--) {
        hold_whole(&layout, "a", DCP_UINT8, 64 * KIB, rank);
        hold_whole(&layout, "b", DCP_UINT8, 64 * KIB, rank);
        hold_whole(&layout, "step", LEAF_VALUE, 0, rank);
    }
    struct save_plan plan = {0};
    MUST(save_plan_build(&plan, &layout, 4, &err));
    struct stored_list stored = {0};
    MUST(stored_list_build(&stored, &plan, &layout, &err));
    ck_assert_uint_eq(stored.layout.shards.count, 3);
    for (size_t i = 0; i < stored.layout.shards.count; i++)
        ck_assert_uint_eq(stored.layout.shards.at[i].rank, 1);
    stored_list_free(&stored);
    save_plan_free(&plan);
    layout_free(&layout);
}
END_TEST

START_TEST(colliding_names_are_made_distinct) {
    struct layout layout = {0};
    const char *names[] = {"a.b", "a/b", "a.b#2", "__metadata__"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        hold_whole(&layout, names[i], DCP_INT32, 1, 0);
    struct save_plan plan = {0};
    MUST(save_plan_build(&plan, &layout, 1, &err));
    ck_assert(plan.renamed[0] == NO_INDEX && plan.renamed[2] == NO_INDEX);
    ck_assert(span_equal(blobs_get(&plan.names, plan.renamed[1]), span_of("a.b#3")));
    ck_assert(span_equal(blobs_get(&plan.names, plan.renamed[3]), span_of("__metadata__#2")));
    save_plan_free(&plan);
    layout_free(&layout);
}
END_TEST

START_TEST(only_an_empty_mapping_gives_way_to_keys_under_it) {
    struct layout layout = {0};
    hold_whole(&layout, "loader", _i ? LEAF_VALUE : LEAF_EMPTY_MAPPING, 0, 0);
    hold_whole(&layout, "loader/rank1", LEAF_VALUE, 0, 1);
    struct save_plan plan = {0};
    if (_i) {
        MUST_FAIL(save_plan_build(&plan, &layout, 2, &err), "'loader' is a value, and also");
    } else {
        MUST(save_plan_build(&plan, &layout, 2, &err));
        struct stored_list stored = {0};
        MUST(stored_list_build(&stored, &plan, &layout, &err));
        ck_assert_uint_eq(stored.layout.leaves.count, 1);
        ck_assert_str_eq(show_name(&stored.layout, 0).text, "loader.rank1");
        stored_list_free(&stored);
    }
    save_plan_free(&plan);
    layout_free(&layout);
}
END_TEST

SUITE("save_plan", {&replicas_are_written_once_and_spread_evenly, 8},
      {&values_and_small_tensors_come_from_the_lowest_rank, 1},
      {&colliding_names_are_made_distinct, 1},
      {&only_an_empty_mapping_gives_way_to_keys_under_it, 2})
