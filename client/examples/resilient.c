/* A trainer in C that loses no step: it takes a snapshot after each, and a checkpoint now and then.
 *
 *     resilient ROOT 1000
 *
 * Kill it and run it again, and it goes on from the last step that it finished. */
#include <dcp.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    WEIGHTS = 100000,
    SAVE_EVERY = 100
};

static int check(int result) {
    if (result < 0) {
        fprintf(stderr, "resilient: %s\n", dcp_last_error());
        exit(1);
    }
    return result;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: resilient ROOT STEPS\n");
        return 2;
    }
    dcp_client *client;
    check(dcp_connect(NULL, &client));
    struct dcp_root_options options = dcp_default_root_options();
    options.snapshots = 1;
    options.keep = 2;
    check(dcp_root_open(client, argv[1], &options));

    static uint32_t weights[WEIGHTS];
    dcp_state *state;
    check(dcp_state_new(&state));
    struct dcp_key path = dcp_name("weights");
    int leaf = check(dcp_state_add_tensor(state, &path, 1, DCP_UINT32, 1, (uint64_t[]){WEIGHTS}));
    check(dcp_state_add_shard(state, leaf, &(struct dcp_shard){.data = weights}));

    struct dcp_offer resumed;
    check(dcp_resume(client, state, DCP_NEWEST, &resumed));
    if (resumed.step >= 0)
        printf("resumed from %s%s\n", resumed.folder, resumed.in_memory ? " in memory" : "");
    for (int64_t step = resumed.step + 1; step <= strtoll(argv[2], NULL, 10); step++) {
        for (uint32_t i = 0; i < WEIGHTS; i++)
            weights[i] = weights[i] * 31 + i + (uint32_t)step;
        dcp_request *request;
        check(dcp_root_save(client, state, step, step % SAVE_EVERY ? DCP_TO_MEMORY : 0, NULL,
                            &request));
        check(dcp_wait(request, DCP_STAGED, DCP_FOREVER));
        dcp_request_free(request);
        printf("step %" PRId64 " has the weight %" PRIu32 "\n", step, weights[WEIGHTS - 1]);
        fflush(stdout);
    }
    /* Makes the last snapshot durable. */
    check(dcp_disconnect(client));
    dcp_state_free(state);
    return 0;
}
