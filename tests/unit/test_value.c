#include "common/tensor/value.h"
#include "tests/unit/support.h"

static void draw_value(struct buffer *out, unsigned depth) {
    struct value_item item = {.tag = (enum value_tag) "NFTifsbltdx"[draw(depth ? 11 : 7)],
                              .count = draw(4),
                              .bytes = {(const uint8_t *)"name", draw(5)}};
    value_append(out, &item);
    uint64_t children = item.tag == VALUE_TYPED;
    if (item.tag == VALUE_LIST || item.tag == VALUE_TUPLE || item.tag == VALUE_MAPPING)
        children = item.count * (item.tag == VALUE_MAPPING ? 2 : 1);
    while (children--)
        draw_value(out, depth - 1);
}

START_TEST(a_value_is_valid_only_when_it_is_whole) {
    seed(_i);
    for (int round = 0; round < 300; round++) {
        struct buffer value = {0};
        draw_value(&value, 3);
        ck_assert(value_is_valid(buffer_span(&value)) && *show_value(buffer_span(&value)).text);
        ck_assert(!value_is_valid((struct span){value.at, draw(value.count)}));
        ck_assert(!value_is_valid((struct span){value.at, value.count + 1}));
        value.at[draw(value.count)] = (uint8_t)draw(256);
        if (value_is_valid(buffer_span(&value)))
            ck_assert(is_utf8(span_of(show_value(buffer_span(&value)).text)));
        buffer_free(&value);
    }
}
END_TEST

START_TEST(endless_nesting_is_refused) {
    struct buffer value = {0};
    for (int depth = 0; depth < 100000; depth++)
        value_append(&value, &(struct value_item){.tag = VALUE_LIST, .count = 1});
    value_append(&value, &(struct value_item){.tag = VALUE_NONE});
    ck_assert(!value_is_valid(buffer_span(&value)));
    buffer_free(&value);
}
END_TEST

SUITE("value", {&a_value_is_valid_only_when_it_is_whole, 2}, {&endless_nesting_is_refused, 1})
