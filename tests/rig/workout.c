/* A trainer whose every byte tells its step, and whose layout keeps changing. It resumes from a
 * root, checks what it has got, and saves. It prints "resumed N", "staged N" and "durable N", and
 * exits with 1 if a call fails, or with 3 on a wrong byte.
 *
 *     workout ROOT [NAME=VALUE ...] */
#include <cuda.h>
#include <dcp.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

/* The trainer's own memory bypasses the counting malloc(), so the test counts only libdcp's
 * allocations. */
void *__real_malloc(size_t size);

static struct {
    char **words;
    const char *root;
    struct dcp_options options;
    int64_t every;   /* steps between checkpoints; those between are snapshots */
    int64_t lasting; /* steps that a layout lasts */
    uint64_t tensors, rows, columns;
    CUstream stream; /* NULL unless the first tensor is on a GPU */
    CUdeviceptr device;
} run;

static const char *text_named(const char *name, const char *fallback) {
    for (char **word = run.words; *word; word++)
        if (strncmp(*word, name, strlen(name)) == 0 && (*word)[strlen(name)] == '=')
            return *word + strlen(name) + 1;
    return fallback;
}

static int64_t number_named(const char *name, int64_t fallback) {
    const char *text = text_named(name, NULL);
    return text ? strtoll(text, NULL, 10) : fallback;
}

static void say(const char *what, int64_t step) {
    printf("%s %" PRId64 "\n", what, step);
    fflush(stdout);
}

static int noted(int result) {
    if (result < 0)
        fprintf(stderr, "workout: %s\n", dcp_last_error());
    return result;
}

static void on_gpu(CUresult result) {
    if (result != CUDA_SUCCESS)
        abort();
}

/* This rank's rows of each tensor, end to end. */
struct model {
    int64_t layout;
    uint64_t tensors, first_row, rows, elements; /* `elements` counts those of one tensor */
    uint32_t *weights;
    dcp_state *state;
    int step_leaf;
};

static void model_free(struct model *model) {
    dcp_state_free(model->state);
    free(model->weights);
    *model = (struct model){0};
}

static int model_shape(struct model *model, int64_t step) {
    int64_t layout = step / run.lasting;
    if (model->state && model->layout == layout)
        return 0;
    model_free(model);
    uint64_t rows = run.rows - (uint64_t)layout * 37 % (run.rows / 2 + 1);
    model->layout = layout;
    model->tensors = run.tensors - (uint64_t)layout * 3 % run.tensors;
    model->first_row = rows * run.options.rank / run.options.world_size;
    model->rows = rows * (run.options.rank + 1) / run.options.world_size - model->first_row;
    model->elements = model->rows * run.columns;
    model->weights = __real_malloc((model->tensors * model->elements + 1) * sizeof(uint32_t));
    if (!model->weights)
        abort();
    memset(model->weights, 0, model->tensors * model->elements * sizeof(uint32_t));

    int r = dcp_state_new(&model->state);
    for (uint64_t i = 0; r >= 0 && i < model->tensors; i++) {
        struct dcp_key path[] = {dcp_name("w"), dcp_position((int64_t)i)};
        struct dcp_shard shard = {.data = model->weights + i * model->elements,
                                  .offset = (uint64_t[]){model->first_row, 0},
                                  .extent = (uint64_t[]){model->rows, run.columns}};
        if (i == 0 && run.device) {
            shard.data = (void *)run.device;
            shard.memory = DCP_CUDA;
            shard.stream = run.stream;
        }
        r = dcp_state_add_tensor(model->state, path, 2, DCP_UINT32, 2,
                                 (uint64_t[]){rows, run.columns});
        r = r < 0 ? r : dcp_state_add_shard(model->state, r, &shard);
    }
    struct dcp_key path = dcp_name("step");
    return noted(r < 0 ? r
                       : (model->step_leaf = dcp_state_add_value(model->state, &path, 1, NULL)));
}

static uint32_t weight_at(const struct model *model, uint64_t index, int64_t step) {
    uint64_t place = model->first_row * run.columns + index % model->elements;
    uint64_t mixed = (place << 24 ^ index / model->elements) + (uint64_t)step * 0x10000000001;
    return (uint32_t)(mixed * 0x9e3779b97f4a7c15 >> 32);
}

static int model_train(struct model *model, int64_t step) {
    int r = model_shape(model, step);
    if (r < 0)
        return r;
    for (uint64_t i = 0; i < model->tensors * model->elements; i++)
        model->weights[i] = weight_at(model, i, step);
    if (run.device) {
        on_gpu(cuMemcpyHtoDAsync(run.device, model->weights, 4 * model->elements, run.stream));
        on_gpu(cuStreamSynchronize(run.stream));
    }
    return noted(dcp_state_set_value(model->state, model->step_leaf,
                                     &(struct dcp_value){DCP_INTEGER, .integer = step}));
}

static void model_check(struct model *model, int64_t step) {
    if (run.device) {
        on_gpu(cuMemcpyDtoHAsync(model->weights, run.device, 4 * model->elements, run.stream));
        on_gpu(cuStreamSynchronize(run.stream));
    }
    struct dcp_value value = {0};
    bool right =
        dcp_state_get_value(model->state, model->step_leaf, &value) == 0 && value.integer == step;
    for (uint64_t i = 0; i < model->tensors * model->elements; i++)
        right &= model->weights[i] == weight_at(model, i, step);
    if (!right) {
        fprintf(stderr, "workout: step %" PRId64 " has come back with wrong bytes\n", step);
        exit(3);
    }
}

/* Waits for the request and frees it. */
static int finish(int started, dcp_request **request) {
    int r = noted(started < 0 ? started : dcp_wait(*request, DCP_DONE, DCP_FOREVER));
    dcp_request_free(*request);
    *request = NULL;
    return r;
}

/* Tries only the newest step, since no step may be damaged in these tests. */
static int resume(dcp_client *client, struct model *model, int64_t *step) {
    dcp_request *request = NULL;
    struct dcp_offer offer = {.step = 0};
    int r = finish(dcp_resume_begin(client, DCP_NEWEST, &request), &request);
    if (r == 0 && (r = noted(dcp_resume_next(client, &offer))) > 0 &&
        (r = model_shape(model, offer.step)) >= 0 &&
        (r = finish(dcp_load(client, model->state, offer.folder, 0, NULL, &request), &request)) ==
            0)
        model_check(model, offer.step);
    if (r == 0 && (r = finish(dcp_resume_end(client, &request), &request)) == 0)
        say("resumed", *step = offer.step);
    return r;
}

static int train(dcp_client *client, struct model *model, int64_t step, int64_t last) {
    dcp_request *writing = NULL;
    int64_t written = 0;
    int r = 0;
    while (r >= 0 && ++step <= last) {
        bool stored = step % run.every == 0;
        if (writing && (stored || dcp_wait(writing, DCP_DONE, 0) != DCP_PENDING) &&
            (r = finish(0, &writing)) == 0)
            say("durable", written);
        dcp_request *request = NULL;
        if (r >= 0 && (r = model_train(model, step)) == 0 &&
            (r = noted(dcp_root_save(client, model->state, step, stored ? 0 : DCP_TO_MEMORY, NULL,
                                     &request))) == 0 &&
            (r = noted(dcp_wait(request, DCP_STAGED, DCP_FOREVER))) == 0)
            say("staged", step);
        if (r == 0 && stored) {
            writing = request;
            written = step;
        } else {
            dcp_request_free(request);
        }
    }
    if (r >= 0 && writing && (r = finish(0, &writing)) == 0)
        say("durable", written);
    dcp_request_free(writing);
    return r;
}

static int attempt(int64_t number) {
    char name[256];
    snprintf(name, sizeof name, "%s-%" PRId64, text_named("attempt", "only"), number);
    run.options.attempt = name;
    struct dcp_root_options options = dcp_default_root_options();
    options.snapshots = run.every > 1;
    options.keep = 2;
    dcp_client *client;
    int r = noted(dcp_connect(&run.options, &client));
    run.options.attempt = NULL;
    if (r < 0)
        return r;
    struct model model = {0};
    int64_t step = 0;
    if ((r = noted(dcp_root_open(client, run.root, &options))) == 0 &&
        (r = resume(client, &model, &step)) == 0)
        r = train(client, &model, step, step + number_named("steps", 10));
    int closed = noted(dcp_disconnect(client));
    model_free(&model);
    return r < 0 ? r : closed;
}

int main(int argc, char **argv) {
    if (argc < 2)
        return 2;
    run.root = argv[1];
    run.words = argv + 2;
    run.options = dcp_default_options();
    run.options.rank = (uint32_t)number_named("rank", 0);
    run.options.world_size = (uint32_t)number_named("ranks", 1);
    run.options.job = text_named("job", "workout");
    run.options.coordinator = text_named("coordinator", NULL);
    run.every = number_named("every", 1);
    run.lasting = number_named("lasting", 7);
    run.tensors = (uint64_t)number_named("tensors", 5);
    run.rows = (uint64_t)number_named("rows", 200);
    run.columns = (uint64_t)number_named("columns", 300);
    if (number_named("gpu", 0)) {
        CUcontext context;
        on_gpu(cuInit(0));
        on_gpu(cuDevicePrimaryCtxRetain(&context, 0));
        on_gpu(cuCtxPushCurrent(context));
        on_gpu(cuStreamCreate(&run.stream, CU_STREAM_NON_BLOCKING));
        on_gpu(cuMemAlloc(&run.device, 4 * run.rows * run.columns));
    }
    for (int64_t number = 0; number < number_named("attempts", 1); number++) {
        if (attempt(number) < 0)
            return 1;
        /* The pause lets the test look at the process between attempts. */
        if (number_named("pause", 0)) {
            say("paused", number);
            getchar();
        }
    }
    return 0;
}
