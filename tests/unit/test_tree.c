#include "client/lib/state/state.h"
#include "common/tensor/value.h"
#include "dcp.h"
#include "tests/unit/support.h"

#define PATH(...)                    \
    (struct dcp_key[]){__VA_ARGS__}, \
        sizeof((struct dcp_key[]){__VA_ARGS__}) / sizeof(struct dcp_key)
#define N dcp_name
#define P dcp_position

static int32_t numbers[3];

static int set_tensor(dcp_tree *tree, const struct dcp_key *path, size_t depth) {
    struct dcp_shard shard = {numbers, (uint64_t[]){2}, (uint64_t[]){3}, NULL, DCP_HOST, NULL};
    return dcp_tree_set_tensor(tree, path, depth,
                               &(struct dcp_tensor){DCP_INT32, 1, (uint64_t[]){5}, 1, &shard});
}

static int set_number(dcp_tree *tree, const struct dcp_key *path, size_t depth, int64_t number) {
    return dcp_tree_set_value(tree, path, depth,
                              &(struct dcp_value){DCP_INTEGER, .integer = number});
}

static int note(void *text, const struct dcp_key *path, size_t depth, dcp_tree *leaf) {
    struct buffer encoded = {0}, value = {0};
    struct dcp_value found;
    MUST(state_encode_path(path, depth, &encoded, &err));
    if (!dcp_tree_tensor(leaf)) {
        ck_assert_int_eq(dcp_tree_value(leaf, &found), 0);
        MUST(state_encode_value(&found, &value, &err));
    }
    buffer_print(text, "%s=%s ", show_path(buffer_span(&encoded)).text,
                 value.count ? show_value(buffer_span(&value)).text : "T");
    buffer_free(&encoded);
    buffer_free(&value);
    return 0;
}

static void assert_leaves(dcp_tree *tree, enum dcp_traversal rule, const char *expected) {
    struct buffer text = {0};
    ck_assert_int_eq(dcp_tree_traverse(tree, rule, note, &text), 0);
    ck_assert_str_eq(buffer_text(&text), expected);
    buffer_free(&text);
}

/* {"x": [t, [33, u, [44, 55]], [66, 77]], "m": {"a": [{"b": 1}]}} */
static dcp_tree *example(void) {
    dcp_tree *tree;
    ck_assert(!dcp_tree_new(&tree) && !set_tensor(tree, PATH(N("x"), P(0))) &&
              !set_number(tree, PATH(N("x"), P(1), P(0)), 33) &&
              !set_tensor(tree, PATH(N("x"), P(1), P(1))) &&
              !set_number(tree, PATH(N("x"), P(1), P(2), P(1)), 55) &&
              !set_number(tree, PATH(N("x"), P(1), P(2), P(0)), 44) &&
              !set_number(tree, PATH(N("x"), P(2), P(0)), 66) &&
              !set_number(tree, PATH(N("x"), P(2), P(1)), 77) &&
              !set_number(tree, PATH(N("m"), N("a"), P(0), N("b")), 1));
    return tree;
}

#define LIST_LEAVES "x.0=T x.1.0=33 x.1.1=T x.1.2=[44, 55] x.2=[66, 77] "

START_TEST(both_rules_of_traversal) {
    dcp_tree *tree = example();
    assert_leaves(tree, DCP_TO_TENSORS, LIST_LEAVES "m={'a': [{'b': 1}]} ");
    assert_leaves(tree, DCP_INTO_MAPPINGS, LIST_LEAVES "m.a.0.b=1 ");
    dcp_tree_free(tree);
}
END_TEST

START_TEST(set_creates_containers_and_pads_lists) {
    dcp_tree *tree;
    ck_assert(!dcp_tree_new(&tree) && !set_tensor(tree, PATH(N("a"), P(2), N("b"))));
    assert_leaves(tree, DCP_TO_TENSORS, "a.0=None a.1=None a.2.b=T ");
    ck_assert(!set_number(tree, PATH(N("a"), P(0), P(1)), 5) &&
              !set_number(tree, PATH(N("a"), P(2)), 6));
    assert_leaves(tree, DCP_TO_TENSORS, "a=[[None, 5], None, 6] ");

    ck_assert_int_eq(set_number(tree, PATH(N("a"), P(2), N("b")), 7), -ENOTDIR);
    ck_assert_ptr_nonnull(strstr(dcp_last_error(), "'a.2.b' cannot be set, since 'a.2' is a leaf"));
    ck_assert_int_eq(set_number(tree, PATH(N("a"), N("b")), 7), -ENOTDIR);
    ck_assert_int_eq(set_tensor(tree, PATH(N("a"), P(-1))), -EINVAL);
    assert_leaves(tree, DCP_TO_TENSORS, "a=[[None, 5], None, 6] ");
    dcp_tree_free(tree);
}
END_TEST

START_TEST(get_gives_nothing_for_what_is_not_there) {
    dcp_tree *tree = example();
    struct dcp_value value;
    ck_assert(!dcp_tree_value(dcp_tree_get(tree, PATH(N("x"), P(1), P(2), P(1))), &value));
    ck_assert(value.type == DCP_INTEGER && value.integer == 55);
    ck_assert(dcp_tree_kind(dcp_tree_get(tree, PATH(N("m"), N("a")))) == DCP_TREE_LIST);
    ck_assert_int_eq(dcp_tree_value(dcp_tree_get(tree, PATH(N("x"))), &value), -EINVAL);
    ck_assert(!dcp_tree_get(tree, PATH(N("y"))) && !dcp_tree_get(tree, PATH(N("x"), P(3))) &&
              !dcp_tree_get(tree, PATH(N("x"), P(-1))) && !dcp_tree_get(tree, PATH(N("m"), P(0))) &&
              !dcp_tree_get(tree, PATH(N("x"), P(0), P(0))) &&
              !dcp_tree_get(tree, PATH(N("x"), P(1), P(0), N("a"))));
    dcp_tree_free(tree);
}
END_TEST

START_TEST(a_tree_becomes_a_state_and_back) {
    dcp_tree *tree = example(), *copy;
    dcp_state *state;
    ck_assert(!dcp_tree_to_state(tree, &state) && !dcp_tree_new(&copy));
    dcp_tree_free(tree);
    ck_assert_uint_eq(dcp_state_leaf_count(state), 6);
    ck_assert(!dcp_tree_set_state(copy, state));
    dcp_state_free(state);
    assert_leaves(copy, DCP_TO_TENSORS, LIST_LEAVES "m={'a': [{'b': 1}]} ");
    ck_assert_ptr_nonnull(dcp_tree_get(copy, PATH(N("x"), P(2), P(1))));
    const struct dcp_tensor *tensor = dcp_tree_tensor(dcp_tree_get(copy, PATH(N("x"), P(0))));
    ck_assert(*tensor->shape == 5 && tensor->shard_count == 1 && tensor->shards->data == numbers &&
              *tensor->shards->offset == 2 && *tensor->shards->extent == 3);
    dcp_tree_free(copy);
}
END_TEST

SUITE("tree", {&both_rules_of_traversal, 1}, {&set_creates_containers_and_pads_lists, 1},
      {&get_gives_nothing_for_what_is_not_there, 1}, {&a_tree_becomes_a_state_and_back, 1})
