/* The parsers of foreign files, on damaged ones. The sanitizers watch every read. */
#include "common/format/header.h"
#include "common/source/pickle.h"
#include "common/source/safetensors.h"
#include "dcp.h"
#include "tests/unit/support.h"

/* Returns a copy of exactly this size, so that a read past its end is caught. The caller frees
 * it. */
static struct span damage(struct span good) {
    size_t size = draw(4) ? good.size : draw(good.size);
    uint8_t *bytes = memcpy(new_array(size, 1), good.data, size);
    for (uint64_t count = size ? 1 + draw(3) : 0; count; count--)
        bytes[draw(size)] = draw(2) ? (uint8_t)draw(256) : good.data[draw(good.size)];
    return (struct span){bytes, size};
}

static int check_inside(void *size, const struct safetensor *tensor, struct error *error) {
    (void)error;
    ck_assert_uint_le(tensor->offset + box_volume(tensor->box) * dtype_get(tensor->dtype)->size,
                      *(uint64_t *)size);
    return 0;
}

START_TEST(a_damaged_header_names_no_byte_outside_its_file) {
    seed(_i);
    struct buffer file = {0};
    header_begin(&file);
    buffer_print(&file, "{\"__metadata__\":{}");
    header_add_tensor(&file, span_of("a\n\"b"), DCP_INT16, 2, (uint64_t[]){3, 2}, 0);
    header_add_tensor(&file, span_of("c"), DCP_BOOL, 0, NULL, 12);
    buffer_print(&file, "}");
    uint64_t length = file.count - sizeof length, size = file.count + 13;
    memcpy(file.at, &length, sizeof length);
    MUST(safetensors_parse(buffer_span(&file), size, check_inside, &size, &err));

    unsigned refused = 0;
    for (int round = 0; round < 2000; round++) {
        struct span bytes = damage(buffer_span(&file));
        refused += safetensors_parse(bytes, size, check_inside, &size, &err) < 0;
        free((void *)bytes.data);
    }
    ck_assert_uint_gt(refused, 1500);
    buffer_free(&file);
}
END_TEST

/* Protocol 4 of m.C() with the attributes a = Size((3, 256)), b = [-2, 0.5, b"x", None], c = a. */
static const char pickled[] = "\x80\x04\x8c\x01m\x8c\x01\x43\x93)\x81}(\x8c\x01\x61"
                              "ctorch\nSize\nK\x03M\x00\x01\x86\x85R\x94\x8c\x01\x62]("
                              "\x8a\x01\xfeG\x3f\xe0\0\0\0\0\0\0C\x01xNe\x8c\x01\x63h\x00ub.";

START_TEST(a_pickle_is_read_as_data_whatever_its_damage) {
    seed(_i);
    struct span good = {(const uint8_t *)pickled, sizeof pickled - 1};
    struct pickle pickle = {0};
    uint64_t sizes[MAX_DIMS];
    unsigned dims;
    MUST(pickle_parse(&pickle, good, &err));
    ck_assert(pickle_calls(&pickle, pickle.top, "C"));
    ck_assert(pickle_sizes(&pickle, pickle_attribute(&pickle, pickle.top, "c"), sizes, &dims));
    ck_assert(dims == 2 && sizes[0] == 3 && sizes[1] == 256);
    uint32_t list = pickle_attribute(&pickle, pickle.top, "b");
    ck_assert(pickle_get(&pickle, pickle_item(&pickle, list, 0))->integer == -2);
    ck_assert(pickle_get(&pickle, pickle_item(&pickle, list, 1))->real == 0.5);
    ck_assert(!pickle_item(&pickle, list, 4) && !pickle_attribute(&pickle, list, "a"));
    pickle_free(&pickle);

    for (int round = 0; round < 2000; round++) {
        struct span bytes = damage(good);
        bool parsed = pickle_parse(&pickle, bytes, &err) == 0;
        ck_assert(!parsed || pickle.top);
        for (uint32_t object = 0; parsed && object < pickle.objects.count; object++)
            if (pickle_sizes(&pickle, pickle_attribute(&pickle, object, "a"), sizes, &dims))
                ck_assert_uint_le(dims, MAX_DIMS);
        pickle_free(&pickle);
        free((void *)bytes.data);
    }
}
END_TEST

static bool rewrite(struct span bytes, struct buffer *out) {
    struct pickle pickle = {0};
    vec_u32 persistent = {0};
    bool ok = pickle_parse(&pickle, bytes, &err) == 0 &&
              pickle_write(&pickle, pickle.top, out, &persistent);
    pickle_free(&pickle);
    vec_free(&persistent);
    return ok;
}

START_TEST(a_pickle_that_is_written_again_means_the_same) {
    seed(_i);
    struct span good = {(const uint8_t *)pickled, sizeof pickled - 1};
    struct buffer once = {0}, twice = {0};
    struct pickle pickle = {0};
    ck_assert(rewrite(good, &once) && rewrite(buffer_span(&once), &twice));
    ck_assert(span_equal(buffer_span(&once), buffer_span(&twice)));
    MUST(pickle_parse(&pickle, buffer_span(&once), &err));
    uint32_t size = pickle_attribute(&pickle, pickle.top, "a");
    ck_assert(pickle_calls(&pickle, size, "Size"));
    ck_assert_uint_eq(pickle_attribute(&pickle, pickle.top, "c"), size);
    pickle_free(&pickle);

    for (int round = 0; round < 2000; round++) {
        struct span bytes = damage(good);
        buffer_truncate(&once, 0);
        rewrite(bytes, &once);
        free((void *)bytes.data);
    }
    buffer_free(&once);
    buffer_free(&twice);
}
END_TEST

SUITE("foreign", {&a_damaged_header_names_no_byte_outside_its_file, 3},
      {&a_pickle_is_read_as_data_whatever_its_damage, 3},
      {&a_pickle_that_is_written_again_means_the_same, 3})
