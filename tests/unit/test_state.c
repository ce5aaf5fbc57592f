#include "dcp.h"
#include "tests/unit/support.h"

START_TEST(the_header_and_the_format_agree_on_dtypes) {
    static const char *const names[] = {[DCP_BOOL] = "bool",
                                        [DCP_UINT8] = "uint8",
                                        [DCP_INT8] = "int8",
                                        [DCP_UINT16] = "uint16",
                                        [DCP_INT16] = "int16",
                                        [DCP_UINT32] = "uint32",
                                        [DCP_INT32] = "int32",
                                        [DCP_UINT64] = "uint64",
                                        [DCP_INT64] = "int64",
                                        [DCP_FLOAT16] = "float16",
                                        [DCP_BFLOAT16] = "bfloat16",
                                        [DCP_FLOAT32] = "float32",
                                        [DCP_FLOAT64] = "float64",
                                        [DCP_COMPLEX32] = "complex32",
                                        [DCP_COMPLEX64] = "complex64",
                                        [DCP_COMPLEX128] = "complex128",
                                        [DCP_FLOAT8_E4M3FN] = "float8_e4m3fn",
                                        [DCP_FLOAT8_E5M2] = "float8_e5m2"};
    for (int dtype = 1; dtype < (int)COUNT_OF(names); dtype++)
        ck_assert_int_eq(dcp_dtype_by_name(names[dtype]), dtype);
    ck_assert(dcp_dtype_size(DCP_BFLOAT16) == 2 && !dcp_dtype_name(0));
}
END_TEST

START_TEST(values_come_back_with_their_types) {
    const struct dcp_value values[] = {
        {.type = DCP_NONE},
        {.type = DCP_BOOLEAN, .integer = 1},
        {.type = DCP_INTEGER, .integer = INT64_MIN},
        {.type = DCP_REAL, .real = 0.1},
        {.type = DCP_STRING, .data = "adam", .size = 4},
        {.type = DCP_BYTES, .data = "\xff\0", .size = 2},
        {.type = DCP_ENCODED, .data = "l\1\0\0\0\0\0\0\0N", .size = 10},
    };
    dcp_state *state;
    ck_assert_int_eq(dcp_state_new(&state), 0);
    for (int i = 0; i < (int)COUNT_OF(values); i++) {
        struct dcp_key path[] = {dcp_name("values"), dcp_position(i)};
        struct dcp_value got;
        ck_assert_int_eq(dcp_state_add_value(state, path, 2, &values[i]), i);
        ck_assert_int_eq(dcp_state_get_value(state, dcp_state_find(state, path, 2), &got), 0);
        ck_assert(got.type == values[i].type && got.integer == values[i].integer &&
                  got.real == values[i].real);
        ck_assert(span_equal((struct span){got.data, got.size},
                             (struct span){values[i].data, values[i].size}));
    }
    dcp_state_free(state);
}
END_TEST

#define REFUSED(call, words) \
    ck_assert_msg((call) < 0 && strstr(dcp_last_error(), words), "%s", dcp_last_error())

START_TEST(mistakes_are_named_and_change_nothing) {
    dcp_state *state;
    ck_assert_int_eq(dcp_state_new(&state), 0);
    struct dcp_key w = dcp_name("w"), other = dcp_name("other"), latin = dcp_name("caf\xe9");
    uint64_t shape[] = {4, 4}, huge[] = {UINT64_MAX, 2};
    ck_assert_int_eq(dcp_state_add_tensor(state, &w, 1, DCP_INT8, 2, shape), 0);
    REFUSED(dcp_state_add_tensor(state, &w, 1, DCP_INT8, 2, shape), "'w' is already");
    REFUSED(dcp_state_add_tensor(state, &other, 1, 99, 2, shape), "not a dtype");
    REFUSED(dcp_state_add_tensor(state, &other, 1, DCP_INT8, 2, huge), "over the limit");
    REFUSED(dcp_state_add_tensor(state, &other, 0, DCP_INT8, 2, shape), "empty");
    REFUSED(dcp_state_add_value(state, &latin, 1, NULL), "not valid UTF-8");
    REFUSED(dcp_state_add_shard(state, 0, &(struct dcp_shard){.offset = (uint64_t[]){1, 0}}),
            "outside its shape [4, 4]");
    REFUSED(dcp_state_set_value(state, 0, NULL), "no value with the number 0");
    REFUSED(dcp_state_set_data(state, (void *[]){shape}, 1), "1 addresses were given for 0 shards");
    ck_assert_uint_eq(dcp_state_leaf_count(state), 1);
    dcp_state_free(state);
}
END_TEST

SUITE("state", {&the_header_and_the_format_agree_on_dtypes, 1},
      {&values_come_back_with_their_types, 1}, {&mistakes_are_named_and_change_nothing, 1})
