#include "daemon/member/store_probe.h"

#include "common/repo/commit.h"

struct store_probe {
    struct work work;
    struct part *part;
    uint64_t device;
    struct error error;
};

static void check(struct work *work) {
    struct store_probe *probe = CONTAINER_OF(work, struct store_probe, work);
    commit_check_store(probe->part->turn.store, &probe->error);
}

static void checked(struct work *work) {
    struct store_probe *probe = CONTAINER_OF(work, struct store_probe, work);
    struct part *part = probe->part;
    part->working = false;
    if (!probe->error.code && !vec_push(&part->job->probed, probe->device))
        (void)error_memory(&probe->error);
    if (probe->error.code)
        part_fail(part, &probe->error);
    free(probe);
    part_advance(part);
}

bool store_probe_may_join(struct part *part) {
    const struct call *first = part->calls.at[0];
    uint64_t device = first->message->call->folder->device;
    bool due = part->kind == &part_save && first->rank == 0;
    for (size_t i = 0; due && i < part->job->probed.count; i++)
        due = part->job->probed.at[i] != device;
    if (!due || part->working)
        return !part->working;
    struct store_probe *probe = malloc(sizeof *probe);
    if (!probe) {
        part_fail_for_memory(part);
        return false;
    }
    *probe = (struct store_probe){{.run = check, .done = checked}, part, device, {0}};
    part->working = true;
    work_submit(part->job->daemon->workers, &probe->work);
    return false;
}
