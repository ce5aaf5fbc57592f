#include "tests/unit/shared_fs.h"

#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "tests/unit/support.h"

#define REAL linux_file_system
#define LEASE_START ".dcpd-lease-"

enum {
    MISS_MS = 5000,
    PROCESSES_MAX = 16,
};

struct shared_fs shared_fs;

/* ---- Taking turns ---- */

static struct thread {
    struct process *process;
    pthread_t id;
    sem_t turn;
    uint64_t wake_ms;
    bool ended;
} threads[PROCESSES_MAX], *running;
static size_t thread_count;
static sem_t all_ended;

static void await(sem_t *semaphore) {
    while (sem_wait(semaphore) < 0)
        continue;
}

/* Gives the turn to the thread that wakes first, and returns that thread. */
static struct thread *pass_turn(const struct thread *from) {
    struct thread *next = NULL;
    for (size_t i = 0; i < thread_count; i++)
        if (!threads[i].ended && (!next || threads[i].wake_ms < next->wake_ms))
            next = &threads[i];
    running = next;
    if (next) {
        shared_fs.now_ms = MAX(shared_fs.now_ms, next->wake_ms);
        shared_fs.current = next->process;
    }
    if (!next || next != from)
        sem_post(next ? &next->turn : &all_ended);
    return next;
}

void shared_fs_sleep(uint64_t ms) {
    struct thread *own = running;
    own->wake_ms = shared_fs.now_ms + ms;
    if (pass_turn(own) != own)
        await(&own->turn);
}

static void *run_thread(void *argument) {
    struct thread *own = argument;
    await(&own->turn);
    own->process->run();
    own->ended = true;
    pass_turn(own);
    return NULL;
}

/* ---- The nodes' caches ---- */

struct miss {
    unsigned node;
    uint64_t key, expires_ms;
};

static VEC(struct miss) misses;
static struct intern seemingly_cancelled;

void shared_fs_run(struct process *processes, size_t count) {
    ck_assert_uint_le(thread_count = count, PROCESSES_MAX);
    sem_init(&all_ended, 0, 0);
    for (size_t i = 0; i < count; i++) {
        threads[i] = (struct thread){&processes[i], .wake_ms = shared_fs.now_ms + draw(100)};
        sem_init(&threads[i].turn, 0, 0);
        ck_assert_int_eq(pthread_create(&threads[i].id, NULL, run_thread, &threads[i]), 0);
    }
    pass_turn(NULL);
    await(&all_ended);
    for (size_t i = 0; i < count; i++)
        pthread_join(threads[i].id, NULL);
    vec_free(&misses);
    intern_free(&seemingly_cancelled);
    seemingly_cancelled = (struct intern){0};
}

static uint64_t key_of(int folder, const char *name) {
    struct stat status = {0};
    fstat(folder, &status);
    return hash_short(span_of(name)) + status.st_ino;
}

static struct miss *find_miss(int folder, const char *name) {
    uint64_t key = key_of(folder, name);
    for (size_t i = misses.count; i-- && misses.at[i].expires_ms > shared_fs.now_ms;)
        if (misses.at[i].key == key && misses.at[i].node == shared_fs.current->node)
            return &misses.at[i];
    return NULL;
}

static bool is_cached_miss(int folder, const char *name) {
    bool cached = find_miss(folder, name);
    shared_fs.stale_misses += cached && faccessat(folder, name, F_OK, 0) == 0;
    return cached;
}

static int note_look_up(int folder, const char *name, int result) {
    struct miss miss = {shared_fs.current->node, key_of(folder, name), shared_fs.now_ms + MISS_MS};
    if (result == -ENOENT && !vec_push(&misses, miss))
        abort();
    return result;
}

static int note_created(int folder, const char *name, int result) {
    for (struct miss *miss; result >= 0 && (miss = find_miss(folder, name));)
        miss->key = 0;
    return result;
}

/* ---- The calls ---- */

enum fate next_fate(bool decisive) {
    struct process *process = shared_fs.current;
    if (process->dead)
        return FAILS;
    shared_fs.calls++;
    uint64_t odds = decisive ? 12 : 600;
    bool paused = shared_fs.injects_faults && draw(odds) == 0;
    shared_fs.pauses += paused;
    shared_fs_sleep(paused ? 500 + draw(20000) : draw(4) ? 0 : draw(20));
    if (!shared_fs.injects_faults)
        return WORKS;
    shared_fs.deaths += process->dead = draw(4 * odds) == 0;
    bool fails = draw(150) == 0;
    shared_fs.errors += fails;
    return process->dead ? FAILS : fails ? FAILS + draw(2) : WORKS;
}

static int result_of(enum fate fate, int result) {
    return fate == WORKS ? result : -EIO;
}

static int fs_open(int folder, const char *name, unsigned flags, mode_t mode) {
    enum fate fate = next_fate(false);
    flags &= ~(unsigned)OPEN_DIRECT;
    if (fate == FAILS)
        return -EIO;
    int file = flags & OPEN_CREATE
                   ? note_created(folder, name, REAL.open(folder, name, flags, mode))
               : is_cached_miss(folder, name)
                   ? -ENOENT
                   : note_look_up(folder, name, REAL.open(folder, name, flags, mode));
    if (fate != WORKS && file >= 0)
        close(file);
    return result_of(fate, file);
}

static ssize_t fs_read(int file, void *data, size_t size, uint64_t offset) {
    return next_fate(false) == WORKS ? REAL.read(file, data, size, offset) : -EIO;
}

static ssize_t fs_write(int file, const void *data, size_t size, uint64_t offset) {
    return next_fate(false) == WORKS ? REAL.write(file, data, size, offset) : -EIO;
}

static int fs_sync(int file) {
    (void)file;
    return result_of(next_fate(false), 0);
}

static int fs_sync_folder(int folder, unsigned levels_up) {
    (void)levels_up;
    return fs_sync(folder);
}

static bool fs_try_lock(int file, bool exclusive) {
    (void)file;
    (void)exclusive;
    return true;
}

static void tell_watcher(int descriptor, const char *name, const char *to) {
    struct store *folder = posix_store_new(dup(descriptor), "", (struct posix_options){0});
    shared_fs.before_change(folder, name, to);
    store_unref(folder);
}

static int remove_watched(int folder, const char *name) {
    if (faccessat(folder, name, F_OK, 0) == 0)
        tell_watcher(folder, name, NULL);
    return REAL.remove(folder, name);
}

static int fs_rename(int folder, const char *from, const char *to) {
    bool into_guard = strchr(to, '/');
    enum fate fate =
        next_fate(strcmp(from, "manifest.dcpd") == 0 || strcmp(to, "manifest.dcpd") == 0);
    if (fate == FAILS || is_cached_miss(folder, from))
        return fate == FAILS ? -EIO : -ENOENT;
    if (into_guard && shared_fs.removed == NO_GUARDS)
        return remove_watched(folder, from);
    char guard[256];
    snprintf(guard, sizeof guard, "%.*s", (int)strcspn(to, "/"), to);
    if (faccessat(folder, from, F_OK, 0) == 0 &&
        (!into_guard || faccessat(folder, guard, F_OK, 0) == 0))
        tell_watcher(folder, from, into_guard ? NULL : to);
    return result_of(fate, note_created(folder, to, REAL.rename(folder, from, to)));
}

static int fs_remove(int folder, const char *name) {
    enum fate fate = next_fate(false);
    if (fate == FAILS || is_cached_miss(folder, name))
        return fate == FAILS ? -EIO : -ENOENT;
    if (shared_fs.removed == NO_CANCELLING && span_ends_with(span_of(name), "manifest.unfinished"))
        return MIN(intern_add(&seemingly_cancelled, span_of(name), NULL), 0);
    if (shared_fs.removed == NO_LEASE_CHECK && strstr(name, ".holder-"))
        return 0;
    return result_of(fate, note_look_up(folder, name, remove_watched(folder, name)));
}

static int fs_touch(int folder, const char *name) {
    if (next_fate(false) != WORKS)
        return -EIO;
    struct timespec now = {(time_t)(shared_fs.now_ms / 1000), (long)(shared_fs.now_ms % 1000)};
    return utimensat(folder, name, (struct timespec[]){now, now}, 0) < 0 ? -errno : 0;
}

static void fs_refresh(int folder, const char *name) {
    (void)folder;
    (void)name;
}

static int fs_open_folder(int folder, const char *name, unsigned flags) {
    if (next_fate(false) != WORKS)
        return -EIO;
    return is_cached_miss(folder, name)
               ? -ENOENT
               : note_look_up(folder, name, REAL.open_folder(folder, name, flags));
}

static int fs_make_folder(int folder, const char *name, mode_t mode) {
    enum fate fate = next_fate(false);
    return fate == FAILS
               ? -EIO
               : result_of(fate, note_created(folder, name, REAL.make_folder(folder, name, mode)));
}

static int fs_remove_folder(int folder, const char *name) {
    enum fate fate = next_fate(false);
    return fate == FAILS ? -EIO : result_of(fate, REAL.remove_folder(folder, name));
}

static bool is_hidden(int folder, const char *name) {
    uint64_t own = shared_fs.current->generation;
    if (shared_fs.removed == NO_LEASE_CHECK)
        return own && span_starts_with(span_of(name), span_of(LEASE_START)) &&
               strtoull(name + strlen(LEASE_START), NULL, 10) > own;
    return shared_fs.removed == MISSES_BELIEVED
               ? find_miss(folder, name) != NULL
               : intern_find(&seemingly_cancelled, span_of(name)) != NO_INDEX;
}

static int fs_list(int folder, struct blobs *names) {
    if (next_fate(false) != WORKS)
        return -EIO;
    struct blobs all = {0};
    int r = REAL.list(folder, &all);
    for (size_t i = 0; r == 0 && i < blobs_count(&all); i++)
        if (!is_hidden(folder, listed_name(&all, i)) && !listing_add(names, listed_name(&all, i)))
            r = -ENOMEM;
    blobs_free(&all);
    return r;
}

static void fs_pause(unsigned ms) {
    if (!shared_fs.current->dead)
        shared_fs_sleep(ms);
}

struct store *shared_fs_open(const char *path) {
    static struct file_system calls;
    calls = REAL;
    calls.open = fs_open;
    calls.read = fs_read;
    calls.write = fs_write;
    calls.sync = fs_sync;
    calls.try_lock = fs_try_lock;
    calls.rename = fs_rename;
    calls.remove = fs_remove;
    calls.touch = fs_touch;
    calls.refresh = fs_refresh;
    calls.open_folder = fs_open_folder;
    calls.make_folder = fs_make_folder;
    calls.remove_folder = fs_remove_folder;
    calls.list = fs_list;
    calls.sync_folder = fs_sync_folder;
    calls.pause = fs_pause;
    return posix_store_new(open(path, O_RDONLY | O_DIRECTORY), path,
                           (struct posix_options){.file_mode = 0600, .file_system = &calls});
}
