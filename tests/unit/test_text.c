#include "tests/unit/support.h"

START_TEST(sizes_are_read_as_people_write_them) {
    static const struct {
        const char *text;
        uint64_t bytes;
    } cases[] = {{"4096", 4096},        {"64G", 64 * GIB},   {" 64 GiB\r\n", 64 * GIB},
                 {"1.5m", 3 * MIB / 2}, {"2GB", 2000000000}, {"25%", 250}};
    uint64_t bytes;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        MUST(parse_size(cases[i].text, 1000, &bytes, &err));
        ck_assert_uint_eq(bytes, cases[i].bytes);
    }
    static const char *const wrong[] = {"", "G", "-1G", "1..5G", "1,5G", "64 gigs", "99999999999T"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        MUST_FAIL(parse_size(wrong[i], 1000, &bytes, &err), "is not a size");
}
END_TEST

START_TEST(times_are_read_as_people_write_them) {
    uint64_t ms;
    ck_assert(parse_duration("0.25", &ms, &err) == 0 && ms == 250);
    ck_assert(parse_duration("30 Min", &ms, &err) == 0 && ms == 1800000);
    MUST_FAIL(parse_duration("soon", &ms, &err), "is not a time");
}
END_TEST

START_TEST(shown_text_is_safe_for_a_terminal) {
    ck_assert_str_eq(show_text(span_of("a\x1b[2J\xff\xc3\xa9")).text, "a\\x1b[2J\\xff\xc3\xa9");
    seed(_i);
    for (int round = 0; round < 500; round++) {
        struct buffer text = {0};
        for (uint64_t length = draw(400); length; length--)
            buffer_print(&text, draw(4) ? "\xe2\x82\xac" : "%c", (int)(1 + draw(255)));
        struct shown shown = show_text(buffer_span(&text));
        ck_assert(is_utf8(span_of(shown.text)) && !strpbrk(shown.text, "\x1b\n\r"));
        buffer_free(&text);
    }
}
END_TEST

START_TEST(ranks_are_shown_as_ranges) {
    ck_assert_str_eq(show_ranks((uint32_t[]){3}, 1).text, "rank 3");
    ck_assert_str_eq(show_ranks((uint32_t[]){0, 1, 2, 5, 7, 8}, 6).text, "ranks 0-2, 5, 7-8");
}
END_TEST

START_TEST(a_file_must_be_utf8_and_may_have_a_byte_order_mark) {
    struct span text = span_of("\xef\xbb\xbf{}");
    MUST(text_require_utf8(&text, &err));
    ck_assert(span_equal(text, span_of("{}")));
    static const struct span others[] = {{(const uint8_t *)"\xff\xfe{\0}\0", 6},
                                         {(const uint8_t *)"{\0}\0", 4},
                                         {(const uint8_t *)"caf\xe9", 4}};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        text = others[i];
        MUST_FAIL(text_require_utf8(&text, &err), "is not UTF-8 text");
    }
}
END_TEST

SUITE("text", {&a_file_must_be_utf8_and_may_have_a_byte_order_mark, 1},
      {&sizes_are_read_as_people_write_them, 1}, {&times_are_read_as_people_write_them, 1},
      {&shown_text_is_safe_for_a_terminal, 1}, {&ranks_are_shown_as_ranges, 1})
