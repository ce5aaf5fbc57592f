#include "daemon/member/vetting.h"

#include "common/storage/commit.h"

struct vetting {
    struct work work;
    struct part *part;
    uint64_t device;
    struct error error;
};

static void check(struct work *work) {
    struct vetting *vetting = CONTAINER_OF(work, struct vetting, work);
    commit_check_rename(&vetting->part->turn.folder, &vetting->error);
}

static void checked(struct work *work) {
    struct vetting *vetting = CONTAINER_OF(work, struct vetting, work);
    struct part *part = vetting->part;
    part->working = false;
    if (!vetting->error.code && !vec_push(&part->job->vetted, vetting->device))
        (void)error_memory(&vetting->error);
    if (vetting->error.code)
        part_fail(part, &vetting->error);
    free(vetting);
    part_advance(part);
}

bool vetting_may_join(struct part *part) {
    const struct call *first = part->calls.at[0];
    uint64_t device = first->message->call->folder->device;
    bool due = part->kind == &part_save && first->rank == 0;
    for (size_t i = 0; due && i < part->job->vetted.count; i++)
        due = part->job->vetted.at[i] != device;
    if (!due || part->working)
        return !part->working;
    struct vetting *vetting = malloc(sizeof *vetting);
    if (!vetting) {
        part_fail_for_memory(part);
        return false;
    }
    *vetting = (struct vetting){{.run = check, .done = checked}, part, device, {0}};
    part->working = true;
    work_submit(part->job->daemon->workers, &vetting->work);
    return false;
}
