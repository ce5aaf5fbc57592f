/* The real repository and stores, on the simulated cluster's file system and on the simulated S3.
 * Trainers and flushers fight over one root, two plain savers over one folder, and readers look at
 * both. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "common/repo/retention.h"
#include "common/repo/stream_files.h"
#include "common/source/native.h"
#include "tests/unit/checkpoint.h"
#include "tests/unit/shared_fs.h"
#include "tests/unit/simulated_s3.h"

#define PLAIN "plain"

enum {
    RANKS = 2,
    RUN_MS = 90000,
    SILENCE_MS = 3000,
};

enum storage {
    FILE_SYSTEM,
    S3,
    S3_WITHOUT_CONDITIONS,
    STORAGES,
};

static struct {
    enum storage storage;
    const char *path;
    const char *violation; /* the first */
    int64_t durable;       /* the newest step that was reported durable */
    bool plain_durable;
    unsigned saves, takeovers, reads;
} world;

static void require(bool condition, const char *violation) {
    if (!condition && !world.violation)
        world.violation = violation;
}

/* Without conditional writes, two jobs may both get a lease, and a late removal hits whatever has
 * replaced the object. */
static void require_of_leases(bool condition, const char *violation) {
    require(condition || world.storage == S3_WITHOUT_CONDITIONS, violation);
}

static struct store *open_root(void) {
    return world.storage == FILE_SYSTEM ? shared_fs_open(world.path) : simulated_s3_open();
}

static bool is_over(void) {
    return world.violation || shared_fs.now_ms > RUN_MS;
}

/* ---- What must hold, checked on the real folder at every change ---- */

/* A checkpoint's id has the generation of its writer's lease in its first half. Each of its files
 * holds just the id. */
struct stored {
    struct buffer bytes;
    struct opened_manifest manifest;
};

static int stored_open(struct stored *stored, struct store *folder, const char *name) {
    struct error fault;
    *stored = (struct stored){0};
    int r = store_read(folder, name, MIB, &stored->bytes, NULL);
    if (r == 0)
        require((r = manifest_open(buffer_span(&stored->bytes), &stored->manifest, &fault)) == 0,
                "a manifest is torn");
    return r;
}

static void stored_close(struct stored *stored) {
    manifest_close(&stored->manifest);
    buffer_free(&stored->bytes);
}

static int read_files(struct store *folder, const struct opened_manifest *manifest) {
    int r = 0;
    for (size_t i = 0; r == 0 && i < blobs_count(&manifest->names); i++) {
        struct buffer bytes = {0};
        r = store_read(folder, show_text(blobs_get(&manifest->names, i)).text, MIB, &bytes, NULL);
        require(r < 0 || span_equal(buffer_span(&bytes), checkpoint_id_span(&manifest->parts.id)),
                "a reader got a mix of two saves");
        buffer_free(&bytes);
    }
    return r;
}

static bool names(const struct opened_manifest *manifest, const char *name) {
    for (size_t i = 0; i < blobs_count(&manifest->names); i++)
        if (span_equal(blobs_get(&manifest->names, i), span_of(name)))
            return true;
    return false;
}

static void before_change(struct store *folder, const char *name, const char *to) {
    bool publishes = to && strcmp(to, MANIFEST_NAME) == 0;
    bool retires = !to && strcmp(name, MANIFEST_NAME) == 0;
    if (!publishes && !retires && (to || strncmp(name, "shard-", 6) != 0))
        return;
    struct stored old, new = {0};
    if (stored_open(&old, folder, MANIFEST_NAME) == 0) {
        require(!names(&old.manifest, name), "a file of a checkpoint was removed");
        require_of_leases(
            (!publishes && !retires) ||
                old.manifest.parts.id.daemon <= shared_fs.current->generation,
            "a checkpoint was replaced or removed under an earlier lease than its own");
    }
    if (publishes && stored_open(&new, folder, name) == 0)
        require(read_files(folder, &new.manifest) == 0, "a checkpoint lacks a file as it appears");
    stored_close(&old);
    stored_close(&new);
}

/* ---- The processes ---- */

static int write_rank(struct store *folder, struct checkpoint_id tag, struct checkpoint_id id,
                      uint32_t rank, struct error *fault) {
    struct shard_file file = {.size = sizeof id};
    struct segment segment = {.size = sizeof id};
    struct rank_files planned = {
        {&file, 1, 1}, {&segment, 1, 1}, .stream_size = BLOCK_SIZE_DEFAULT};
    _Alignas(BULK_ALIGNMENT) uint8_t data[BULK_ALIGNMENT] = {0};
    memcpy(data, &id, sizeof id);
    struct stream_files files;
    int r = stream_files_init_write(&files, folder, &planned, tag, rank)
                ? stream_files_open(&files, fault)
                : -ENOMEM;
    if (r == 0)
        r = stream_files_move(&files, &segment, 0, data, sizeof id, fault);
    if (r == 0)
        r = stream_files_close(&files, fault);
    stream_files_discard(&files);
    stream_files_free(&files);
    return r;
}

static int commit_ranks(struct commit *commit, struct checkpoint_id id, struct error *fault) {
    static const struct planned_file planned[RANKS] = {{.rank = 0}, {.rank = 1}};
    struct plan_sections sections = {0};
    struct blobs values = {0};
    Pb__Files files = PB__FILES__INIT;
    struct checkpoint_contents contents = {
        planned, RANKS, .manifest = {id, RANKS, BLOCK_SIZE_DEFAULT, &sections, &files, &values}};
    return checkpoint_commit(commit, &contents, fault);
}

/* Each rank is on a node of its own. */
static int save(struct store *root, const char *name, uint64_t daemon, uint64_t content,
                const struct root_lease *lease) {
    struct process *process = shared_fs.current;
    struct checkpoint_id tag = {daemon, draw(UINT64_MAX)}, id = {process->generation, content};
    struct store *folder = NULL;
    struct commit *commit = NULL;
    struct error fault;
    int r = store_open_folder(root, name, FOLDER_CREATE, &folder);
    if (r < 0)
        return r;
    r = commit_begin(folder, &checkpoint_format, tag, lease, &commit, &fault);
    unsigned home = process->node;
    for (uint32_t rank = 0; r == 0 && rank < RANKS; rank++) {
        process->node = (home + rank) % SHARED_FS_NODES;
        r = rank ? commit_check_begun(folder, tag, lease, &fault) : 0;
        if (r == 0)
            r = write_rank(folder, tag, id, rank, &fault);
    }
    process->node = home;
    if (r == 0)
        r = commit_ranks(commit, id, &fault);
    commit_free(commit);
    if (r < 0)
        commit_cancel(folder, &checkpoint_format, tag, NULL);
    store_unref(folder);
    r = process->dead ? -EIO : r;
    world.saves += r == 0;
    return r;
}

static int save_step(const struct root_lease *lease, int64_t step, uint64_t content,
                     uint32_t keep) {
    struct error fault;
    int r = save(lease->root, step_name(step).text, lease->holder.daemon, content, lease);
    if (r < 0)
        return r;
    world.durable = MAX(world.durable, step);
    return retention_apply(lease, &(struct retention){.up_to = step, .keep = keep}, &fault);
}

/* Starts as a new daemon, on any node. Returns the newest step, or a negative errno less one. */
static int64_t take_over(struct root_lease *lease, bool closing) {
    static const atomic_bool never;
    struct process *process = shared_fs.current;
    process->dead = false;
    process->generation = lease->generation = 0;
    process->node = (unsigned)draw(SHARED_FS_NODES);
    lease->holder = (struct lease_holder){.daemon = 1 + draw(UINT64_MAX)};
    struct lease_request request = {SILENCE_MS, 60000, .closing = closing, .cancelled = &never};
    struct error fault;
    vec_steps steps = {0};
    int r = lease_acquire(lease, &request, &fault);
    process->generation = lease->generation;
    int64_t durable = world.durable;
    if (r == 0)
        r = root_scan(lease->root, &steps, &fault);
    int64_t newest = steps_newest(&steps, INT64_MAX).step;
    vec_free(&steps);
    /* A successor may have moved on during the scan. */
    if (r == 0 && (r = lease_check(lease, &fault)) == 0)
        require_of_leases(newest >= durable, "a resume went back past a durable step");
    world.takeovers += r == 0;
    return r < 0 ? r - 1 : newest;
}

static void train(void) {
    struct root_lease lease = {.root = open_root()};
    while (!is_over()) {
        int64_t step = take_over(&lease, false);
        uint32_t keep = (uint32_t)draw(3);
        struct error fault;
        /* Some runs save the same steps again. */
        if (step > 2 && draw(2))
            step -= 1 + (int64_t)draw(2);
        if (step >= -1 && draw(4))
            retention_apply(&lease, &(struct retention){step, keep, .at_start = true}, &fault);
        for (uint64_t left = step < -1 ? 0 : 1 + draw(5); left && !is_over(); left--)
            if (lease_send_heartbeat(&lease) == -ENOLCK ||
                save_step(&lease, ++step, draw(UINT64_MAX), keep) == -ENOLCK)
                break;
        if (lease.generation)
            lease_release(&lease);
        shared_fs_sleep(draw(2000));
    }
    store_unref(lease.root);
}

/* The survivors of a job all hold the same next step. */
static void flush(void) {
    struct root_lease lease = {.root = open_root()};
    while (!is_over()) {
        int64_t step = world.durable + 1;
        if (take_over(&lease, true) >= -1)
            save_step(&lease, step, (uint64_t)step, 1);
        if (lease.generation)
            lease_release(&lease);
        shared_fs_sleep(draw(8000));
    }
    store_unref(lease.root);
}

static void save_plainly(void) {
    struct store *root = open_root();
    for (; !is_over(); shared_fs_sleep(draw(3) ? draw(5000) : 0)) {
        shared_fs.current->dead = false;
        world.plain_durable |= save(root, PLAIN, 1 + draw(UINT64_MAX), draw(UINT64_MAX), NULL) == 0;
    }
    store_unref(root);
}

static int read_folder(struct store *root, const char *name) {
    struct store *folder = NULL;
    struct stored stored = {0};
    int r = store_open_folder(root, name, 0, &folder);
    if (r == 0)
        r = stored_open(&stored, folder, MANIFEST_NAME);
    if (r == 0)
        world.reads += read_files(folder, &stored.manifest) == 0;
    stored_close(&stored);
    store_unref(folder);
    return r;
}

static void evaluate(void) {
    struct store *root = open_root();
    for (; !is_over(); shared_fs_sleep(draw(3000))) {
        shared_fs.current->dead = false;
        vec_steps steps = {0};
        struct error fault;
        bool had_step = world.durable >= 0, had_plain = world.plain_durable;
        if (root_scan(root, &steps, &fault) == 0) {
            int64_t newest = steps_newest(&steps, INT64_MAX).step;
            require_of_leases(newest >= 0 || !had_step,
                              "a reader found a root with durable steps empty");
            read_folder(root, step_name(newest).text);
        }
        vec_free(&steps);
        require(read_folder(root, PLAIN) != -ENOENT || !had_plain, "a durable folder was empty");
    }
    store_unref(root);
}

static size_t count_names(struct store *root, const char *name) {
    struct store *folder = NULL;
    struct blobs listed = {0};
    if (!name || store_open_folder(root, name, 0, &folder) == 0)
        store_list(name ? folder : root, &listed);
    size_t count = blobs_count(&listed);
    blobs_free(&listed);
    store_unref(folder);
    return count;
}

/* Once the faults have stopped, one more run clears away all that is left. */
static void finish(void) {
    struct root_lease lease = {.root = open_root()};
    struct error fault;
    int64_t step = take_over(&lease, false);
    require(step >= -1, "the lease never lapsed");
    if (step >= -1) {
        require(step < 0 || read_folder(lease.root, step_name(step).text) == 0,
                "the newest step does not load");
        retention_apply(&lease, &(struct retention){step, 1, .at_start = true}, &fault);
        require(save_step(&lease, ++step, 0, 1) == 0, "the last save failed");
        lease_release(&lease);
        shared_fs.current->generation = 0;
        require(save(lease.root, PLAIN, 1, 0, NULL) == 0, "the last plain save failed");
        /* The step, the plain folder and the released lease; then the files of a checkpoint. */
        require(count_names(lease.root, NULL) == 3 &&
                    count_names(lease.root, step_name(step).text) == RANKS + 2 &&
                    count_names(lease.root, PLAIN) == RANKS + 2,
                "files were left over");
    }
    store_unref(lease.root);
}

static const char *simulate(enum storage storage, int number, enum removed_rule removed) {
    char path[] = "/dev/shm/dcpd-unit-XXXXXX";
    ck_assert(mkdtemp(path));
    seed(number);
    memset(&world, 0, sizeof world);
    world.storage = storage;
    world.path = path;
    simulated_s3_begin(storage == S3);
    world.durable = -1;
    shared_fs = (struct shared_fs){
        .removed = removed, .injects_faults = true, .before_change = before_change};
    struct process processes[] = {{.run = train},
                                  {.run = train},
                                  {.run = flush},
                                  {.run = flush},
                                  {save_plainly, .node = 0},
                                  {save_plainly, .node = 3},
                                  {evaluate, .node = 0},
                                  {evaluate, .node = 6}};
    shared_fs_run(processes, COUNT_OF(processes));
    shared_fs.injects_faults = false;
    if (removed == ALL_RULES && !world.violation)
        shared_fs_run(&(struct process){.run = finish}, 1);
    remove_folder(posix_store_new(open(path, O_RDONLY), path, (struct posix_options){0}));
    simulated_s3_end();
    return world.violation;
}

/* DCPD_TEST_SEEDS makes each of these a long run. */
START_TEST(nothing_durable_is_lost_and_no_reader_gets_a_mix) {
    const char *asked = getenv("DCPD_TEST_SEEDS");
    int count = asked ? (int)strtol(asked, NULL, 10) : 10;
    unsigned saves = 0, takeovers = 0, reads = 0, calls = 0, errors = 0, pauses = 0, deaths = 0,
             stale = 0;
    for (int number = 0; number < count; number++) {
        const char *violation = simulate(_i, number, ALL_RULES);
        ck_assert_msg(!violation, "seed %d: %s", number, violation);
        saves += world.saves;
        takeovers += world.takeovers;
        reads += world.reads;
        calls += shared_fs.calls;
        errors += shared_fs.errors;
        pauses += shared_fs.pauses;
        deaths += shared_fs.deaths;
        stale += shared_fs.stale_misses;
    }
    printf("%s, %d seeds: %u saves, %u leases, %u reads; %u calls, with %u errors, %u pauses, %u "
           "deaths "
           "and %u stale misses\n",
           (const char *[]){"file system", "S3", "S3 without conditions"}[_i], count, saves,
           takeovers, reads, calls, errors, pauses, deaths, stale);
    ck_assert(saves > 10u * count && takeovers > 4u * count && reads > 10u * count);
    ck_assert(errors && pauses && deaths && (stale || _i != FILE_SYSTEM));
}
END_TEST

START_TEST(the_simulation_notices_a_rule_that_is_taken_out) {
    int number = 0;
    while (!simulate(FILE_SYSTEM, number, NO_CANCELLING + _i))
        ck_assert_msg(++number < 400, "rule %d is not missed", NO_CANCELLING + _i);
    printf("without rule %d, seed %d: %s\n", NO_CANCELLING + _i, number, world.violation);
}
END_TEST

START_TEST(the_simulation_of_s3_notices_a_rule_that_is_taken_out) {
    int number = 0;
    while (!simulate(S3, number, NO_CANCELLING + _i))
        ck_assert_msg(++number < 400, "rule %d is not missed", NO_CANCELLING + _i);
}
END_TEST

SUITE("repository", {&nothing_durable_is_lost_and_no_reader_gets_a_mix, STORAGES},
      {&the_simulation_of_s3_notices_a_rule_that_is_taken_out, NO_GUARDS},
      {&the_simulation_notices_a_rule_that_is_taken_out, MISSES_BELIEVED})
