#include "daemon/member/publication.h"

#include "common/base/machine.h"
#include "common/repo/checkpoint.h"
#include "daemon/member/frozen_files.h"
#include "daemon/member/rooted.h"
#include "daemon/member/streams.h"

enum {
    /* So that one slow save does not hold up the rest, and `keep` still bounds the disk. */
    SAVES_WRITTEN_AT_ONCE = 2
};

static struct part *part_of(struct work *work) {
    return CONTAINER_OF(work, struct part, publication.work);
}

static bool has_files(const struct part *part) {
    for (size_t i = 0; i < part->stream_count; i++)
        if (part->streams[i].files.file_count)
            return true;
    return false;
}

/* Or the lease would be that of another folder, and retention would never see this step. */
static int check_within_root(const struct part *part, struct error *err) {
    struct store *root = part->publication.lease.root, *folder = NULL;
    int r = root_open_step(root, part->root->step, 0, &folder, err);
    if (r == -ENOENT || (r == 0 && !store_is_same(folder, part->turn.store)))
        r = error_set(err, -ESTALE,
                      "%s has been moved or deleted since the job opened it; resume, or open the "
                      "root again",
                      root->path);
    store_unref(folder);
    return r;
}

static void run_begin(struct work *work) {
    struct part *part = part_of(work);
    struct publication *publication = &part->publication;
    struct error *err = &publication->error;
    int r = 0;
    if (!part_has_rank_0(part))
        r = has_files(part) ? commit_check_begun(part->turn.store, part->id, part->root, err) : 0;
    else if (!part->root || (r = check_within_root(part, err)) == 0)
        r = commit_begin(part->turn.store, &checkpoint_format, part->id,
                         part->root ? &publication->lease : NULL, &publication->commit, err);
    err->code = r;
}

static void begun(struct work *work) {
    struct part *part = part_of(work);
    part->publication.phase = PUBLICATION_BEGUN;
    part->progress_ms = now_ms();
    if (part->publication.error.code)
        part_fail(part, &part->publication.error);
    if (!part->failed && part_has_rank_0(part)) {
        Pb__Report report = PB__REPORT__INIT;
        report.kind = PB__REPORT__KIND__BEGUN;
        part_report(part, &report);
    }
    if (!part->failed)
        streams_open_files(part);
    part_advance(part);
}

/* What keeps a save to a root with retention from taking more room yet, or NULL. */
static const char *waiting_for_room(const struct part *part) {
    const struct vault *vault = part->job->vault;
    if (!vault->root.options.keep)
        return NULL;
    unsigned earlier = 0;
    const struct part *other;
    TAILQ_FOREACH(other, &part->job->parts, link)
        earlier += other->sequence < part->sequence && other->root && !other->ended &&
                   other->root->action == PB__ROOT_CALL__ACTION__SAVE;
    if (earlier >= SAVES_WRITTEN_AT_ONCE)
        return "storage to finish earlier saves";
    return maintenance_is_sweeping(vault->maintenance) ? "the deletion of old checkpoints" : NULL;
}

/* Returns whether the save may begin. */
static bool copy_lease(struct part *part) {
    const struct vault *vault = part->job->vault;
    const struct root_lease *lease = vault ? maintenance_lease(vault->maintenance) : NULL;
    part->awaiting = lease ? waiting_for_room(part) : NULL;
    if (!lease) {
        struct error err;
        error_format(&err, -ENOLCK, 0,
                     "this job lost its lease on the root before it could write %s: the root was "
                     "closed or deleted, or another job took it over; run one job on each root",
                     part->turn.store->path);
        part_fail(part, &err);
    }
    if (!lease || part->awaiting)
        return false;
    part->publication.lease = *lease;
    store_ref(lease->root);
    return true;
}

void publication_advance(struct part *part) {
    struct publication *publication = &part->publication;
    if (publication->phase != PUBLICATION_WAITING || publication_awaits_other_node(part) ||
        (part->memory.waiting && frozen_files_apply(part)) ||
        (part->root && part_has_rank_0(part) && !copy_lease(part)))
        return;
    publication->phase = PUBLICATION_BEGINNING;
    publication->work = (struct work){.run = run_begin, .done = begun};
    work_submit(part->job->daemon->workers, &publication->work);
}

bool publication_awaits_other_node(const struct part *part) {
    return part->kind == &part_save && part->streams && !rooted_in_memory(part) &&
           !part_has_rank_0(part) && !part->publication.begun_elsewhere;
}

/* Rank 0's node also removes the files of nodes that have been lost. */
static void run_cancel(struct work *work) {
    const struct part *part = part_of(work);
    struct intern names = {0};
    bool own_only = !part_has_rank_0(part);
    for (size_t i = 0; own_only && i < part->stream_count; i++)
        own_only = stream_files_add_names(&part->streams[i].files, &names);
    commit_cancel(part->turn.store, &checkpoint_format, part->id, own_only ? &names : NULL);
    intern_free(&names);
}

static void cancelled(struct work *work) {
    part_of(work)->publication.phase = PUBLICATION_CANCELLED;
    part_advance(part_of(work));
}

bool publication_cancel(struct part *part) {
    struct publication *publication = &part->publication;
    if (publication->phase != PUBLICATION_BEGUN)
        return publication->phase == PUBLICATION_WAITING ||
               publication->phase == PUBLICATION_CANCELLED;
    /* A coordinator that is out of reach may still commit the save, which is the better end. */
    if (part->finished && part->job->abandoned && !publication->commit)
        return true;
    commit_free(publication->commit);
    publication->commit = NULL;
    publication->phase = PUBLICATION_CANCELLING;
    publication->work = (struct work){.run = run_cancel, .done = cancelled};
    work_submit(part->job->daemon->workers, &publication->work);
    return false;
}

void publication_free(struct publication *publication) {
    commit_free(publication->commit);
    store_unref(publication->lease.root);
    *publication = (struct publication){0};
}
