#include "daemon/job/commit.h"

#include "common/repo/checkpoint.h"
#include "daemon/job/frozen_files.h"
#include "daemon/job/save.h"
#include "daemon/job/streams.h"

enum {
    /* With two saves at once, one slow save does not hold up the rest, and `keep` still bounds the
     * disk space. */
    SAVES_WRITTEN_AT_ONCE = 2
};

static struct commit_progress *progress_of(struct work *work) {
    return CONTAINER_OF(work, struct commit_progress, work);
}

static void submit(struct round *round, void (*run)(struct work *), void (*done)(struct work *)) {
    round->save->commit.round = round;
    round->save->commit.work = (struct work){.run = run, .done = done};
    work_submit(round->job->node->workers, &round->save->commit.work);
}

static bool has_files(const struct round *round) {
    for (size_t i = 0; i < round->streams.count; i++)
        if (round->streams.at[i].files.file_count)
            return true;
    return false;
}

/* If the step's folder were not in the leased root, the lease would not protect it, and retention
 * would never see it. */
static int check_within_root(const struct round *round, struct store *root, struct error *err) {
    struct store *folder = NULL;
    int r = root_open_step(root, round->core.step, 0, &folder, err);
    if (r == -ENOENT || (r == 0 && !store_is_same(folder, round->folder.store)))
        r = error_set(err, -ESTALE,
                      "%s has been moved or deleted since the job opened it; resume, or open the "
                      "root again",
                      root->path);
    store_unref(folder);
    return r;
}

/* On a worker thread: rank 0's node begins the commit, and any other node checks that it sees that
 * commit in its folder. */
static void run_begin(struct work *work) {
    struct commit_progress *progress = progress_of(work);
    const struct round *round = progress->round;
    struct store *folder = round->folder.store;
    bool leased = round->core.root;
    struct error *err = &progress->error;
    int r = 0;
    if (!round_has_rank_0(round))
        r = has_files(round) ? commit_check_begun(folder, round->core.id, leased, err) : 0;
    else if (!leased || (r = check_within_root(round, progress->lease.root, err)) == 0)
        r = commit_begin(folder, &checkpoint_format, round->core.id,
                         leased ? &progress->lease : NULL, &progress->commit, err);
    err->code = r;
}

static void begun(struct work *work) {
    struct commit_progress *progress = progress_of(work);
    struct round *round = progress->round;
    progress->phase = COMMIT_BEGUN;
    if (progress->error.code)
        round_fail(round, &progress->error);
    if (!round_has_failed(round) && round_has_rank_0(round))
        round_send(round, REPORT(round->core.sequence, COMMIT_BEGUN, commit_begun, EMPTY_BODY));
    if (!round_has_failed(round))
        streams_open_files(round);
    round_note_progress(round);
}

/* In a root with retention, a save takes no more disk space while this returns a reason. */
static const char *waiting_for_space(const struct round *round,
                                     const struct snapshot_cache *cache) {
    if (!cache->root.options.keep)
        return NULL;
    unsigned earlier = 0;
    const struct member_round *other;
    /* A save counts until it is released, since only then is its retention queued. */
    ROUNDS_FOREACH(other, round->job)
        earlier += other->sequence < round->core.sequence && other->state.phase != MEMBER_OVER &&
                   member_round_has_action(other, PB__ROOT_CALL__ACTION__SAVE);
    if (earlier >= SAVES_WRITTEN_AT_ONCE)
        return "storage to finish earlier saves";
    return maintenance_is_deleting(cache->maintenance) ? "the deletion of old checkpoints" : NULL;
}

/* Gives the commit a copy of the root's lease. Returns false if the save must wait for disk space,
 * or has failed because the lease is lost. */
static bool copy_lease(struct round *round) {
    const struct snapshot_cache *cache = job_cache(round->job);
    const struct root_lease *lease = cache ? maintenance_lease(cache->maintenance) : NULL;
    round->awaiting = lease ? waiting_for_space(round, cache) : NULL;
    if (!lease) {
        struct error err;
        error_format(&err, -ENOLCK, 0,
                     "this job lost its lease on the root before it could write %s: the root was "
                     "closed or deleted, or another job took it over; run one job on each root",
                     round->folder.store->path);
        round_fail(round, &err);
    }
    if (!lease || round->awaiting)
        return false;
    round->save->commit.lease = *lease;
    store_ref(lease->root);
    return true;
}

void commit_begin_when_due(struct round *round) {
    struct commit_progress *progress = &round->save->commit;
    if (progress->phase != COMMIT_WAITING || commit_awaits_other_node(round) ||
        (round->streams.memory.waiting && frozen_files_apply(round)) ||
        (round->core.root && round_has_rank_0(round) && !copy_lease(round)))
        return;
    progress->phase = COMMIT_BEGINNING;
    submit(round, run_begin, begun);
}

bool commit_awaits_other_node(const struct round *round) {
    return round->core.kind == KIND_SAVE && round->streams.at &&
           !member_round_in_memory(&round->core) && !round_has_rank_0(round) &&
           !round->save->commit.begun_by_rank_0;
}

/* Rank 0's node also removes the files of nodes that have been lost. */
static void run_cancel(struct work *work) {
    const struct round *round = progress_of(work)->round;
    struct intern names = {0};
    bool own_only = !round_has_rank_0(round);
    for (size_t i = 0; own_only && i < round->streams.count; i++)
        own_only = stream_files_add_names(&round->streams.at[i].files, &names);
    commit_cancel(round->folder.store, &checkpoint_format, round->core.id,
                  own_only ? &names : NULL);
    intern_free(&names);
}

static void cancelled(struct work *work) {
    progress_of(work)->phase = COMMIT_CANCELLED;
    round_wake(progress_of(work)->round);
}

bool commit_remove_files(struct round *round) {
    struct commit_progress *progress = &round->save->commit;
    if (progress->phase != COMMIT_BEGUN)
        return progress->phase == COMMIT_WAITING || progress->phase == COMMIT_CANCELLED;
    if (member_round_may_yet_commit(&round->core) && !progress->commit)
        return true;
    commit_free(progress->commit);
    progress->commit = NULL;
    progress->phase = COMMIT_CANCELLING;
    submit(round, run_cancel, cancelled);
    return false;
}

void commit_progress_free(struct commit_progress *progress) {
    commit_free(progress->commit);
    store_unref(progress->lease.root);
}
