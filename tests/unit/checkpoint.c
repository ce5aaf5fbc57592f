#include "tests/unit/checkpoint.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/copy/host.h"
#include "common/plan/save_plan.h"
#include "common/repo/open.h"
#include "common/repo/stream_files.h"
#include "common/store/posix.h"
#include "common/tensor/value.h"
#include "daemon/core/coordinator/job_plan.h"
#include "dcp.h"

void draw_tensors(struct test_state *state, uint64_t elements) {
    static const unsigned dtypes[] = {DCP_UINT8, DCP_BFLOAT16, DCP_FLOAT32, DCP_INT64,
                                      DCP_COMPLEX128};
    state->tensor_count = 1 + draw(COUNT_OF(state->tensors));
    for (size_t t = 0; t < state->tensor_count; t++) {
        struct test_tensor *tensor = &state->tensors[t];
        tensor->dtype = dtypes[draw(COUNT_OF(dtypes))];
        tensor->dims = (unsigned)draw(TEST_DIMS + 1);
        uint64_t longest = draw(TEST_DIMS), left = elements;
        for (unsigned d = 0; d < tensor->dims; d++) {
            tensor->shape[d] = draw(30) ? 1 + draw(5) : 0;
            left /= MAX(tensor->shape[d], 1);
        }
        if (tensor->dims)
            tensor->shape[longest % tensor->dims] *= 1 + draw(left + 1);
    }
}

void test_state_free(struct test_state *state) {
    for (size_t rank = 0; rank < COUNT_OF(state->ranks); rank++)
        layout_free(&state->ranks[rank]);
}

void draw_sharding(struct test_state *state, bool partial) {
    test_state_free(state);
    state->world_size = 1 + (uint32_t)draw(COUNT_OF(state->ranks));
    vec_boxes boxes = {0};
    for (size_t t = 0; t < state->tensor_count; t++) {
        const struct test_tensor *tensor = &state->tensors[t];
        char name[32];
        snprintf(name, sizeof name, "model/%zu", t);
        for (uint32_t rank = 0; rank < state->world_size; rank++)
            add_leaf(&state->ranks[rank], name, tensor->dtype, tensor->dims, tensor->shape);
        draw_tiling(&boxes, tensor->dims, tensor->shape);
        for (size_t i = 0; i < boxes.count; i++)
            for (uint64_t copies = draw(2) + !partial; copies; copies--)
                MUST(layout_add_shard(&state->ranks[draw(state->world_size)], (uint32_t)t, 0,
                                      boxes.at[i].offset, boxes.at[i].extent, &err));
    }
    vec_free(&boxes);
    uint32_t salt = add_leaf(&state->ranks[0], "salt", LEAF_VALUE, 0, NULL);
    MUST(layout_add_shard(&state->ranks[0], salt, 0, NULL, NULL, &err));
}

struct store *temporary_folder(void) {
    char path[] = "/tmp/dcpd-unit-XXXXXX";
    ck_assert(mkdtemp(path));
    return posix_store_new(open(path, O_RDONLY | O_DIRECTORY), path,
                           (struct posix_options){.file_mode = 0600});
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status;
    (void)type;
    (void)walk;
    return remove(path);
}

void remove_folder(struct store *folder) {
    ck_assert_int_eq(nftw(folder->path, remove_entry, 4, FTW_DEPTH | FTW_PHYS), 0);
    store_unref(folder);
}

/* A shard in memory: its dimensions in any order, with gaps, some of them running backwards. */
struct held {
    uint8_t *block;
    int64_t strides[TEST_DIMS];
    struct shard_memory memory;
};

static struct held *hold(const struct layout *layout) {
    struct held *all = new_array(layout->shards.count, sizeof *all);
    for (size_t shard = 0; shard < layout->shards.count; shard++) {
        struct held *held = &all[shard];
        struct box box = layout_box(layout, shard);
        unsigned size = layout_element_size(layout, layout->shards.at[shard].leaf);
        bool dense = draw(2);
        uint64_t turn = dense ? 0 : draw(TEST_DIMS), span = 1, start = 0;
        for (unsigned i = box.dims; i--;) {
            uint64_t d = (i + turn) % box.dims, extent = MAX(box.extent[d], 1);
            span += dense ? 0 : draw(2);
            held->strides[d] = (int64_t)span;
            if (!dense && draw(4) == 0) {
                held->strides[d] = -(int64_t)span;
                start += (extent - 1) * span;
            }
            span *= extent;
        }
        held->block = new_array(span, MAX(size, 1));
        held->memory = (struct shard_memory){
            (uintptr_t)held->block + start * size, 0, size, box.dims, box.extent, held->strides};
    }
    return all;
}

static void let_go(const struct layout *layout, struct held *held) {
    for (size_t shard = 0; shard < layout->shards.count; shard++)
        free(held[shard].block);
    free(held);
}

/* Fills the shards, or counts their wrong bytes. */
static uint64_t visit_bytes(const struct layout *layout, const struct held *held, uint8_t salt,
                            bool fill) {
    uint64_t wrong = 0;
    for (size_t shard = 0; shard < layout->shards.count; shard++) {
        const struct shard_memory *memory = &held[shard].memory;
        struct box box = layout_box(layout, shard);
        uint32_t leaf = layout->shards.at[shard].leaf;
        for (uint64_t n = 0; n < box_volume(box); n++) {
            uint8_t *element = (uint8_t *)(uintptr_t)memory->address;
            for (uint64_t d = box.dims, rest = n; d--; rest /= box.extent[d])
                element +=
                    (int64_t)(rest % box.extent[d]) * memory->strides[d] * memory->element_size;
            uint64_t index = element_index(box, layout_shape(layout, leaf), n);
            for (unsigned b = 0; b < memory->element_size; b++) {
                uint8_t byte =
                    (uint8_t)((((index * 16 + b) * 8 + leaf) * 0x9e3779b97f4a7c15 >> 56) + salt);
                wrong += element[b] != byte;
                if (fill)
                    element[b] = byte;
            }
        }
    }
    return wrong;
}

static int locate(void *held, uint64_t shard, struct shard_memory *memory) {
    *memory = ((struct held *)held)[shard].memory;
    return 1;
}

struct staging_buffer {
    uint8_t *data;
    bool filling;
    const struct copy_kernel *kernel;
    uint64_t begin, end;
    bool *touched; /* for each block */
};

static int copy_rows(void *context, const struct rows *rows) {
    const struct staging_buffer *staging = context;
    uint64_t end = rows->stream + (rows->count - 1) * rows->stream_pitch + rows->width;
    if (rows->stream < staging->begin || end > staging->end)
        ck_abort_msg("a copy left its chunk");
    for (uint64_t block = rows->stream / BLOCK_SIZE_DEFAULT; block * BLOCK_SIZE_DEFAULT < end;
         block++)
        staging->touched[block] = true;
    host_copy_rows(staging->kernel, rows, staging->data + rows->stream, staging->filling);
    return 0;
}

static struct staging_buffer staging_new(uint64_t size, bool filling) {
    return (struct staging_buffer){
        aligned_alloc(BULK_ALIGNMENT, size + BULK_ALIGNMENT), filling, copy_kernel_best(), 0, 0,
        new_array(size / BLOCK_SIZE_DEFAULT, sizeof(bool))};
}

/* Copies in chunks that may end anywhere, even within an element. */
static void copy_stream(struct staging_buffer *staging, uint64_t size, const vec_u64 *pieces,
                        struct held *held) {
    struct regions regions = {0};
    MUST(regions_build(&regions, pieces_span(pieces), size, locate, held, &err));
    for (staging->begin = 0; staging->begin < size; staging->begin = staging->end) {
        staging->end = staging->begin + 1 + draw(60000);
        regions_walk(&regions, staging->begin, staging->end, copy_rows, staging);
    }
    copy_fence();
    regions_free(&regions);
}

static int move_all(struct stream_files *files, uint8_t *staging) {
    int r = stream_files_open(files, &err);
    for (size_t i = 0; r == 0 && i < files->segments->count; i++) {
        const struct segment *segment = &files->segments->at[i];
        r = stream_files_move(files, segment, segment->stream_offset,
                              staging + segment->stream_offset, segment->size, &err);
    }
    return r < 0 ? r : stream_files_close(files, &err);
}

static int write_rank(const struct layout *layout, struct stream_files *files, uint8_t salt,
                      struct file_list *list) {
    struct held *held = hold(layout);
    struct staging_buffer staging = staging_new(files->stream_size, true);
    visit_bytes(layout, held, salt, true);
    copy_stream(&staging, files->stream_size, &files->rank_files->pieces, held);
    int r = move_all(files, staging.data);
    ck_assert(
        vec_append(&list->checksums, files->checksums, files->stream_size / BLOCK_SIZE_DEFAULT));
    for (size_t i = 0; i < files->file_count; i++) {
        const struct shard_file *file = &files->rank_files->files.at[i];
        ck_assert(vec_push(&list->sizes, file->size) &&
                  vec_push(&list->data_offsets, file->header.count));
    }
    free(staging.data);
    free(staging.touched);
    let_go(layout, held);
    return r;
}

static int commit_files(struct commit *commit, const struct save_plan *plan,
                        const struct layout *layout, struct checkpoint_id id,
                        const struct file_list *list, uint8_t salt) {
    struct plan_sections sections = {0};
    struct blobs values = {0};
    value_append(&values.bytes, &(struct value_item){.tag = VALUE_INT, .integer = salt});
    ck_assert(plan_sections_pack(&sections, plan, layout) && blobs_add(&values, (struct span){0}));
    Pb__Files files = {PROTOBUF_C_MESSAGE_INIT(&pb__files__descriptor),
                       NULL,
                       list->sizes.count,
                       list->sizes.at,
                       list->sizes.count,
                       list->data_offsets.at,
                       list->checksums.count,
                       list->checksums.at};
    struct checkpoint_contents contents = {
        plan->files.at, plan->files.count,
        .manifest = {id, 1, BLOCK_SIZE_DEFAULT, &sections, &files, &values}};
    int r = checkpoint_commit(commit, &contents, &err);
    plan_sections_free(&sections);
    blobs_free(&values);
    return r;
}

int save_state(const struct test_state *state, struct store *folder, uint8_t salt) {
    struct layout all = {0};
    struct save_plan plan = {0};
    for (uint32_t rank = 0; rank < state->world_size; rank++)
        MUST(layout_merge(&all, &state->ranks[rank], rank, &err));
    MUST(save_plan_build(&plan, &all, state->world_size, &err));

    struct checkpoint_id id = {random_u64(), random_u64()};
    struct span names[COUNT_OF(state->tensors) + 1] = {{0}};
    struct planned_shards planned = {&all, plan.slots, plan.offsets, names};
    struct rank_files ranks[COUNT_OF(state->ranks)] = {0};
    struct stream_files files[COUNT_OF(state->ranks)];
    struct file_list list = {0};
    struct commit *commit = NULL;
    int r = commit_begin(folder, &checkpoint_format, id, NULL, &commit, &err);
    size_t begin = 0;
    for (uint32_t rank = 0; rank < state->world_size; rank++) {
        size_t end = begin + state->ranks[rank].shards.count;
        MUST(rank_files_build(&ranks[rank], &planned, begin, end, &err));
        ck_assert(stream_files_init_write(&files[rank], folder, &ranks[rank], id, rank));
        r = r < 0 ? r : write_rank(&state->ranks[rank], &files[rank], salt, &list);
        begin = end;
    }
    r = r < 0 ? r : commit_files(commit, &plan, &all, id, &list, salt);
    commit_free(commit);
    for (uint32_t rank = 0; rank < state->world_size; rank++) {
        if (r < 0)
            stream_files_discard(&files[rank]);
        stream_files_free(&files[rank]);
        rank_files_free(&ranks[rank]);
    }
    if (r < 0)
        commit_cancel(folder, &checkpoint_format, id, NULL);
    file_list_free(&list);
    save_plan_free(&plan);
    layout_free(&all);
    return r;
}

static int check_ranks(const struct test_state *state, const struct rank_load *ranks,
                       struct staging_buffer *staging, uint64_t size) {
    struct value_item salt;
    struct span value = blobs_get(&ranks[0].values, 0);
    ck_assert(value_next(&value, &salt));
    for (uint32_t rank = 0; rank < state->world_size; rank++) {
        struct held *held = hold(&state->ranks[rank]);
        copy_stream(staging, size, &ranks[rank].pieces, held);
        ck_assert_uint_eq(visit_bytes(&state->ranks[rank], held, (uint8_t)salt.integer, false), 0);
        let_go(&state->ranks[rank], held);
    }
    for (uint64_t block = 0; block < size / BLOCK_SIZE_DEFAULT; block++)
        ck_assert_msg(staging->touched && staging->touched[block],
                      "a block was read that no rank needs");
    return (int)salt.integer;
}

int load_state(const struct test_state *state, struct store *folder) {
    struct checkpoint_index *checkpoint_index;
    int r = checkpoint_open(folder, NULL, &checkpoint_index, &err);
    if (r < 0)
        return r;
    struct rank_load ranks[COUNT_OF(state->ranks)] = {0};
    struct load_plan plan = {0};
    for (uint32_t rank = 0; rank < state->world_size; rank++)
        ranks[rank].wanted = &state->ranks[rank];
    MUST(load_plan_build(&plan, checkpoint_index, folder, ranks, state->world_size, &err));
    for (size_t i = 1; i < plan.segments.count; i++) {
        const struct segment *a = &plan.segments.at[i - 1], *b = &plan.segments.at[i];
        ck_assert_msg(a->file < b->file || a->file_offset + a->size < b->file_offset,
                      "a block is read twice");
    }
    struct stream_files files;
    struct staging_buffer staging = staging_new(plan.stream_size, false);
    ck_assert(stream_files_init_read(&files, folder, checkpoint_index, &plan));
    if ((r = move_all(&files, staging.data)) == 0)
        r = check_ranks(state, ranks, &staging, plan.stream_size);
    stream_files_discard(&files);
    stream_files_free(&files);
    free(staging.data);
    free(staging.touched);
    for (uint32_t rank = 0; rank < state->world_size; rank++)
        rank_load_free(&ranks[rank]);
    load_plan_free(&plan);
    checkpoint_index_unref(checkpoint_index);
    return r;
}
