#include "daemon/job/store_probe.h"

#include "common/repo/commit.h"

struct store_probe {
    struct work work;
    struct round *round;
    uint64_t device;
    struct error error;
};

static void check(struct work *work) {
    struct store_probe *probe = CONTAINER_OF(work, struct store_probe, work);
    commit_check_store(probe->round->folder.store, &probe->error);
}

static void checked(struct work *work) {
    struct store_probe *probe = CONTAINER_OF(work, struct store_probe, work);
    struct round *round = probe->round;
    round->working = false;
    if (!probe->error.code && !vec_push(&round->job->probed_devices, probe->device))
        (void)error_memory(&probe->error);
    if (probe->error.code)
        round_fail(round, &probe->error);
    free(probe);
    round_wake(round);
}

bool store_probe_run(struct round *round) {
    const struct call *first = round->calls.at[0];
    uint64_t device = first->body->folder->device;
    bool due = round->core.kind == KIND_SAVE && first->rank == 0;
    for (size_t i = 0; due && i < round->job->probed_devices.count; i++)
        due = round->job->probed_devices.at[i] != device;
    if (!due || round->working)
        return !round->working;
    struct store_probe *probe = malloc(sizeof *probe);
    if (!probe) {
        round_fail_for_memory(round);
        return false;
    }
    *probe = (struct store_probe){{.run = check, .done = checked}, round, device, {0}};
    round->working = true;
    work_submit(round->job->node->workers, &probe->work);
    return false;
}
