/* A trainer in C that checkpoints through dcpd. Start it under a launcher:
 *
 *     torchrun --nproc-per-node 2 --no-python trainer FOLDER 100
 *     srun --nodes 4 trainer FOLDER 100      (with dcpd --peer-listen on every node)
 *
 * Run it again with more steps and any number of ranks, and it goes on from where it stopped.
 * `dcpctl save --stop`, or SIGUSR1 to any rank, ends it early. Each rank holds some rows of one
 * matrix, and prints their sum at the end. */
#include <dcp.h>
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    ROWS = 1000,
    COLUMNS = 512,
    SAVE_EVERY = 10
};

static int check(int result) {
    if (result < 0) {
        fprintf(stderr, "trainer: %s\n", dcp_last_error());
        exit(1);
    }
    return result;
}

static dcp_client *_Atomic training;

static void on_signal(int number) {
    (void)number;
    dcp_request_save(training, DCP_STEP_STOP); //@1742@ NOLINT(bugprone-signal-handler,cert-sig30-c)
}

static void train(uint32_t *weights, uint64_t first_row, uint64_t rows, int64_t step) {
    for (uint64_t i = 0; i < rows * COLUMNS; i++)
        weights[i] = weights[i] * 31 + (uint32_t)(first_row * COLUMNS + i + (uint64_t)step);
}

/* Returns the step that the folder holds, or 0 if it holds no checkpoint. */
static int64_t resume(dcp_client *client, dcp_state *state, int step_leaf, const char *folder) {
    dcp_state *found;
    dcp_request *request = NULL;
    const char *keys[] = {"step"};
    check(dcp_state_new(&found));
    int r = dcp_describe(client, found, folder, keys, 1, 0, &request);
    if (r == 0)
        r = dcp_wait(request, DCP_DONE, DCP_FOREVER);
    dcp_request_free(request);

    struct dcp_value step = {.integer = 0};
    if (r != -ENOENT) {
        check(r);
        check(dcp_load(client, state, folder, 0, found, &request));
        check(dcp_wait(request, DCP_DONE, DCP_FOREVER));
        dcp_request_free(request);
        check(dcp_state_get_value(state, step_leaf, &step));
    }
    dcp_state_free(found);
    return step.integer;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: trainer FOLDER STEPS\n");
        return 2;
    }
    const char *folder = argv[1];
    int64_t steps = strtoll(argv[2], NULL, 10);

    struct dcp_options options = dcp_default_options();
    dcp_launcher_options(&options);
    dcp_client *client;
    check(dcp_connect(&options, &client));

    uint64_t first_row = (uint64_t)ROWS * options.rank / options.world_size;
    uint64_t rows = (uint64_t)ROWS * (options.rank + 1) / options.world_size - first_row;
    uint32_t *weights = calloc(rows * COLUMNS + 1, sizeof *weights);
    if (!weights)
        return 1;

    dcp_state *state;
    check(dcp_state_new(&state));
    struct dcp_key weights_path[] = {dcp_name("model"), dcp_name("weights")};
    struct dcp_key step_path[] = {dcp_name("step")};
    uint64_t shape[] = {ROWS, COLUMNS}, offset[] = {first_row, 0}, extent[] = {rows, COLUMNS};
    int tensor = check(dcp_state_add_tensor(state, weights_path, 2, DCP_UINT32, 2, shape));
    check(dcp_state_add_shard(
        state, tensor, &(struct dcp_shard){.data = weights, .offset = offset, .extent = extent}));
    int step_leaf = check(dcp_state_add_value(state, step_path, 1, NULL));

    int64_t resumed = resume(client, state, step_leaf, folder);
    check(dcp_steps_begin(client));
    training = client;
    signal(SIGUSR1, on_signal);
    int asked = 0;
    for (int64_t step = resumed + 1; step <= steps && !(asked & DCP_STEP_STOP); step++) {
        train(weights, first_row, rows, step);
        asked = check(dcp_step(client, step));
        if (!asked && step % SAVE_EVERY != 0 && step != steps)
            continue;
        dcp_request *request;
        check(dcp_state_set_value(state, step_leaf,
                                  &(struct dcp_value){.type = DCP_INTEGER, .integer = step}));
        check(dcp_save(client, state, folder, 0, &request));
        /* Once the save is staged, training goes on while the daemon writes. */
        check(dcp_wait(request, DCP_STAGED, DCP_FOREVER));
        dcp_request_free(request);
    }
    training = NULL;
    /* Waits until the saves are durable, and fails if one was not. */
    check(dcp_disconnect(client));

    uint64_t sum = 0;
    for (uint64_t i = 0; i < rows * COLUMNS; i++)
        sum += weights[i];
    printf("rank %u resumed at step %" PRId64 " and ends with the sum %" PRIu64 "\n", options.rank,
           resumed, sum);
    dcp_state_free(state);
    free(weights);
    return 0;
}
