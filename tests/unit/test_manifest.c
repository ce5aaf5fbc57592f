#include "common/copy/crc.h"
#include "common/plan/save_plan.h"
#include "common/tensor/value.h"
#include "dcp.h"
#include "tests/unit/checkpoint.h"

/* Two rows of "w" in one file, and the value "step". */
static void build(struct buffer *out, const char *file_name, uint64_t file_size) {
    struct layout layout = {0};
    uint32_t leaf = add_leaf(&layout, "w", DCP_INT32, 2, (uint64_t[]){2, 3});
    MUST(layout_add_shard(&layout, leaf, 0, (uint64_t[]){0, 0}, (uint64_t[]){2, 3}, &err));
    MUST(layout_add_shard(&layout, add_leaf(&layout, "step", LEAF_VALUE, 0, NULL), 0, NULL, NULL,
                          &err));
    struct save_plan plan = {0};
    struct plan_sections sections = {0};
    struct blobs values = {0}, names = {0};
    MUST(save_plan_build(&plan, &layout, 1, &err));
    ck_assert(plan_sections_pack(&sections, &plan, &layout) && blobs_add(&values, span_of("T")) &&
              blobs_add(&names, span_of(file_name)));
    Pb__Blobs names_message = blobs_to_message(&names);
    Pb__Files files = {PROTOBUF_C_MESSAGE_INIT(&pb__files__descriptor),
                       &names_message,
                       1,
                       &file_size,
                       1,
                       (uint64_t[]){8},
                       1,
                       (uint32_t[]){0}};
    manifest_pack(&(struct manifest_parts){{1, 2}, 1, 4096, &sections, &files, &values}, out);
    blobs_free(&values);
    blobs_free(&names);
    plan_sections_free(&sections);
    save_plan_free(&plan);
    layout_free(&layout);
}

static int unpack(struct span bytes) {
    struct checkpoint_index *checkpoint_index = NULL;
    int r = manifest_unpack(bytes, &checkpoint_index, &err);
    checkpoint_index_unref(checkpoint_index);
    return r;
}

START_TEST(every_flipped_bit_and_every_cut_is_rejected) {
    struct buffer file = {0};
    build(&file, "a.safetensors", 32);
    MUST(unpack(buffer_span(&file)));
    for (size_t at = 0; at < file.count; at++) {
        MUST_FAIL(unpack((struct span){file.at, at}), "damaged");
        for (unsigned bit = 0; bit < 8; bit++) {
            file.at[at] ^= (uint8_t)(1u << bit);
            MUST_FAIL(unpack(buffer_span(&file)), "damaged");
            file.at[at] ^= (uint8_t)(1u << bit);
        }
    }
    buffer_free(&file);
}
END_TEST

/* Recomputes the checksums, as a hostile writer would. */
static void reseal(struct buffer *file) {
    uint32_t head_size;
    memcpy(&head_size, file->at + 12, sizeof head_size);
    Pb__ManifestHead *head =
        message_unpack(&pb__manifest_head__descriptor, (struct span){file->at + 16, head_size});
    const uint8_t *body = file->at + 20 + head_size;
    for (size_t i = 0; i < head->n_sections; body += head->sections[i++]->size)
        head->sections[i]->checksum = checksum_of((struct span){body, head->sections[i]->size});
    pb__manifest_head__pack(head, file->at + 16);
    message_free(head);
    uint32_t checksum = checksum_of((struct span){file->at, 16 + (size_t)head_size});
    memcpy(file->at + 16 + head_size, &checksum, sizeof checksum);
}

START_TEST(nonsense_under_valid_checksums_does_no_harm) {
    seed(_i);
    unsigned rejected = 0;
    for (int round = 0; round < 2000; round++) {
        struct buffer file = {0};
        build(&file, "a.safetensors", 32);
        size_t body = 20 + (size_t)file.at[12];
        for (uint64_t changes = 1 + draw(3); changes; changes--)
            file.at[body + draw(file.count - body)] = (uint8_t)draw(draw(2) ? 256 : 4);
        reseal(&file);
        if (unpack(buffer_span(&file)) < 0) {
            ck_assert(!strstr(err.message, "checksum"));
            rejected++;
        }
        buffer_free(&file);
    }
    ck_assert_uint_gt(rejected, 1000);
}
END_TEST

START_TEST(nothing_outside_the_folder_or_the_file_can_be_named) {
    static const char *const names[] = {"../a", "/etc/passwd", "..", "", "a"};
    struct buffer file = {0};
    build(&file, names[_i], 31);
    MUST_FAIL(unpack(buffer_span(&file)), _i < 4 ? "outside its folder" : "outside its file");
    buffer_free(&file);
}
END_TEST

START_TEST(a_newer_format_asks_for_an_upgrade) {
    struct buffer file = {0};
    build(&file, "a.safetensors", 32);
    file.at[8] = FORMAT_VERSION + 1;
    reseal(&file);
    MUST_FAIL(unpack(buffer_span(&file)), "upgrade dcpd");
    buffer_free(&file);
}
END_TEST

START_TEST(the_checksum_is_crc32c) {
    ck_assert_uint_eq(checksum_of(span_of("123456789")), 0xe3069283);
}
END_TEST

SUITE("manifest", {&every_flipped_bit_and_every_cut_is_rejected, 1},
      {&nonsense_under_valid_checksums_does_no_harm, 2},
      {&nothing_outside_the_folder_or_the_file_can_be_named, 5},
      {&a_newer_format_asks_for_an_upgrade, 1}, {&the_checksum_is_crc32c, 1})
