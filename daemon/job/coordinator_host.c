#include "daemon/job/coordinator_host.h"

#include <openssl/rand.h>

#include "common/base/machine.h"
#include "common/repo/open.h"
#include "daemon/job/root_access.h"
#include "daemon/job/save.h"

struct destination {
    struct store *store;
    char *file; /* for a load: NULL, or the one file in the folder */

    /* For a save. */
    struct checkpoint_id id;
    struct commit *commit;
    unsigned new_folders;
    struct export *export; /* NULL, or what is to follow the commit */
};

static struct job *job_of_context(void *link) {
    return CONTAINER_OF(link, struct job, link);
}

static bool make_key(uint8_t *key, size_t size) {
    return RAND_bytes(key, (int)size) == 1;
}

static void send_order(void *link, void *peer, const Pb__Order *order) {
    link_send_order(link, peer, order);
}

static void submit(void *link, struct work *work) {
    work_submit(job_of_context(link)->node->workers, work);
}

static int keep_manifest(void *link, struct checkpoint_id id, struct span manifest,
                         struct error *err) {
    struct snapshot_cache *cache = job_cache(job_of_context(link));
    return cache ? cache_add_manifest(cache, id, manifest, err)
                 : error_set(err, -ECANCELED, "the coordinator's own node has left the round");
}

static void take_commit(struct destination *destination, struct round *round) {
    struct save *save = round->save;
    destination->id = round->core.id;
    destination->commit = save->commit.commit;
    destination->export = save->export;
    /* A root may have been made for this job, at another time than the step's folder. */
    destination->new_folders = MAX(save->created_levels, round->core.root ? 2 : 0);
    save->commit.commit = NULL;
    save->export = NULL;
}

static int open_destination(void *link, uint64_t sequence, struct destination **out,
                            struct error *err) {
    struct member_round *each;
    ROUNDS_FOREACH(each, job_of_context(link))
        if (each->sequence == sequence && round_of(each)->folder.held)
            break;
    if (!each)
        return error_set(err, -ECANCELED, "the coordinator's own node has left the round");
    struct round *round = round_of(each);
    struct destination *destination = calloc(1, sizeof *destination);
    if (!destination || (round->folder.file && !(destination->file = strdup(round->folder.file)))) {
        free(destination);
        return error_memory(err);
    }
    destination->store = store_ref(round->folder.store);
    if (each->kind == KIND_SAVE)
        take_commit(destination, round);
    *out = destination;
    return 0;
}

/* Only the export stays, since the loop watches its progress. */
static void close_folder(struct destination *destination) {
    commit_free(destination->commit);
    store_unref(destination->store);
    destination->commit = NULL;
    destination->store = NULL;
}

static void close_destination(struct destination *destination) {
    close_folder(destination);
    export_free(destination->export);
    free(destination->file);
    free(destination);
}

static struct export_progress export_progress(const struct destination *destination) {
    const struct export *export = destination->export;
    return export ? (struct export_progress){export->done, export->total}
                  : (struct export_progress){0};
}

static void cancel_export(struct destination *destination) {
    if (destination->export)
        destination->export->cancelled = true;
}

/* ---- On a worker thread ---- */

static int identify(struct destination *destination, struct checkpoint_id *id, struct error *err) {
    struct checkpoint_stamp stamp = {0};
    int r = checkpoint_stamp(destination->store, destination->file, &stamp, err);
    *id = stamp.id;
    close_folder(destination);
    return r;
}

static void cancel_commit(struct destination *destination) {
    if (destination->commit)
        commit_cancel(destination->store, &checkpoint_format, destination->id, NULL);
    close_folder(destination);
}

static int export_committed(const struct destination *destination, struct error *err) {
    struct checkpoint_index *index = NULL;
    int r = checkpoint_open(destination->store, NULL, &index, err);
    if (r == 0)
        r = export_run(destination->export, destination->store, index, err);
    if (r < 0)
        error_prefix(err, "%s is durable, but its export failed", destination->store->path);
    checkpoint_index_unref(index);
    return r;
}

static int commit(struct destination *destination, struct checkpoint_contents contents,
                  struct error *err) {
    contents.new_folders = destination->new_folders;
    int r = destination->commit
                ? checkpoint_commit(destination->commit, &contents, err)
                : error_set(err, -EBADMSG,
                            "the members reported their files before the save had begun");
    if (r < 0)
        cancel_commit(destination);
    else if (destination->export)
        r = export_committed(destination, err);
    close_folder(destination);
    return r;
}

const struct coordinator_host job_coordinator_host = {.now_ms = now_ms,
                                                      .make_key = make_key,
                                                      .send = send_order,
                                                      .submit = submit,
                                                      .peer_host = link_peer_host,
                                                      .keep_manifest = keep_manifest,
                                                      .open_destination = open_destination,
                                                      .close_destination = close_destination,
                                                      .export_progress = export_progress,
                                                      .cancel_export = cancel_export,
                                                      .identify = identify,
                                                      .commit = commit,
                                                      .cancel_commit = cancel_commit};
