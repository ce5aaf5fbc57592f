/* A save plan over all members' layouts. It is reused for as long as the layouts stay the same and
 * the same leaves differ between ranks. */
#pragma once

#include "common/format/manifest.h"
#include "common/plan/save_plan.h"
#include "common/tensor/shared_layout.h"
#include "proto/job.pb-c.h"
#include <pthread.h>

struct plan_member {
    struct shared_layout *layout;
    vec_u32 job_leaves; /* each leaf's number in the job's layout */
    size_t first_shard;
    size_t value_count; /* how many of its values go into the manifest */
    vec_u32 renamed;
    struct blobs names;
};

struct job_plan {
    unsigned references;
    uint32_t world_size;
    size_t leaf_count;             /* of all members */
    vec_u32 differing;             /* the leaves that are saved for each rank */
    struct buffer differing_names; /* dotted, each with a NUL */
    struct save_plan plan;
    pthread_mutex_t mutex; /* guards `packed` and `sections`: commits may overlap */
    bool packed;
    struct plan_sections sections;
    size_t member_count;
    struct plan_member members[]; /* ordered by their lowest rank */
};

/* The caller gives each member a reference to its layout. NULL if memory runs out. */
struct job_plan *job_plan_new(size_t member_count, uint32_t world_size);
struct job_plan *job_plan_ref(struct job_plan *plan);
void job_plan_unref(struct job_plan *plan);

/* Builds the plan, which is slow. Any thread may call it. `joined` has each member's report. */
int job_plan_build(struct job_plan *plan, Pb__Report *const *joined, struct error *err);

/* Whether the plan can be reused: these reports, of unchanged layouts, show the same differing
 * leaves as when it was built. */
bool job_plan_fits(const struct job_plan *plan, Pb__Report *const *joined);

/* Fills `sections`, once. This is left to the first commit, since no trainer waits for that. Any
 * thread may call it. */
int job_plan_pack(struct job_plan *plan, struct error *err);

/* A message that borrows from the plan and points into itself. */
struct plan_message {
    Pb__MemberPlan plan;
    Pb__Places places;
    Pb__Blobs names;
};

void job_plan_for_member(const struct job_plan *plan, size_t member, struct plan_message *message);

/* What the members have reported about their files, in the order of the plan's files. */
struct file_list {
    vec_u64 sizes, data_offsets;
    vec_u32 checksums;
};

/* Fails unless the reports, one for each member, cover exactly the planned files. */
int job_plan_collect_files(const struct job_plan *plan, const Pb__WrittenFiles *const *reports,
                           struct file_list *list, struct error *err);
void file_list_free(struct file_list *list);
