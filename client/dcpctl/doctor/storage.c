/* The checks of the folder that checkpoints are to go to. */
#include <inttypes.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "client/dcpctl/doctor/checks.h"
#include "client/dcpctl/progress.h"
#include "client/lib/folder.h"
#include "common/base/machine.h"
#include "common/store/posix.h"
#include "common/store/s3/s3.h"
#include "common/store/url.h"

/* In bytes a second. Below this rate, a node's share of a large model takes many minutes. */
#define SLOW (100 * MIB)

static struct store *open_store(const char *path) {
    struct store *store = NULL;
    struct error ignored;
    folder_create_store(path, &store, &ignored);
    return store;
}

static void check_direct(struct doctor *doctor, struct store *folder) {
    static _Alignas(BULK_ALIGNMENT) const uint8_t page[BULK_ALIGNMENT] = {1};
    uint64_t refusals = file_system_direct_refusals();
    struct upload_options options = {"direct", "direct.unfinished", .bulk_size = sizeof page};
    struct upload *upload = NULL;
    int r = store_upload(folder, &options, (struct span){page, sizeof page}, &upload);
    upload_release(upload);
    if (r < 0)
        doctor_report(doctor, "direct I/O", VERDICT_FAULT,
                      "free some space, or choose another folder", "writing a file: %s",
                      strerror(-r));
    else if (file_system_direct_refusals() != refusals)
        doctor_report(doctor, "direct I/O", VERDICT_WARNING,
                      "use a file system or mount option that allows O_DIRECT",
                      "it is refused, so saves go through the page cache, which is slower");
    else
        doctor_report(doctor, "direct I/O", VERDICT_OK, NULL, "it is allowed");
}

/* Returns the operation that failed, or NULL. */
static const char *try_commit(struct store *folder, int *code) {
    struct upload_options options = {.name = "old", .temporary_name = "new"};
    struct upload *upload = NULL;
    if ((*code = store_upload(folder, &options, span_of("x"), &upload)) < 0)
        return "write and sync a file";
    *code = folder->ops->finish(upload);
    upload_release(upload);
    if (*code < 0)
        return "rename a file";
    if ((*code = folder->ops->touch(folder, options.name)) < 0)
        return "set the time of a file";
    return (*code = folder->ops->sync(folder, 0)) < 0 ? "sync a folder" : NULL;
}

static void check_abilities(struct doctor *doctor, struct store *folder, const char *parent) {
    struct statfs system = {0};
    int code;
    const char *missing = try_commit(folder, &code);
    fstatfs(posix_store_descriptor(folder), &system);
    if (missing)
        doctor_report(doctor, "folder", VERDICT_FAULT,
                      "choose a folder with room, on a file system that has an atomic rename",
                      "cannot %s in %s: %s", missing, parent, strerror(-code));
    else if (system.f_type == TMPFS_MAGIC || system.f_type == OVERLAYFS_SUPER_MAGIC)
        doctor_report(doctor, "folder", VERDICT_WARNING,
                      "save to a mounted volume or shared storage", "%s is %s", parent,
                      system.f_type == TMPFS_MAGIC
                          ? "in memory, and goes with the node"
                          : "on an overlay, which goes with its container");
    else
        doctor_report(doctor, "folder", VERDICT_OK, NULL, "%s can rename and sync, and has %s free",
                      parent, show_size(system.f_bavail * (uint64_t)system.f_bsize).text);
}

static void check_bucket(struct doctor *doctor, const char *url) {
    struct store *folder = NULL;
    struct blobs names = {0};
    struct error err;
    int r = url_spell_out(&doctor->folder, url, &err);
    buffer_print(&doctor->folder, "/dcpd-doctor-%016" PRIx64, random_u64());
    if (r == 0 && (r = folder_create_store(buffer_text(&doctor->folder), &folder, &err)) == 0 &&
        ((r = store_list(folder, &names)) < 0 || (r = store_create_mark(folder, "mark")) < 0 ||
         (r = store_remove(folder, "mark", NULL)) < 0))
        error_format(&err, r, 1, "cannot list, write and delete in %s",
                     show_text(span_of(url)).text);
    if (r < 0) {
        doctor_report(doctor, "bucket", VERDICT_FAULT,
                      "correct what is named; `aws s3 ls` uses the same settings", "%s",
                      err.message);
        buffer_free(&doctor->folder);
    } else if (s3_honours_conditions(folder)) {
        doctor_report(doctor, "bucket", VERDICT_OK, NULL,
                      "it can be listed and written, and honours conditional writes");
    } else {
        doctor_report(doctor, "bucket", VERDICT_WARNING,
                      "start no two jobs on one root at the same moment",
                      "it ignores conditional writes, so taking a root's lease takes seconds, and "
                      "rests on timing");
    }
    blobs_free(&names);
    store_unref(folder);
}

void check_folder(struct doctor *doctor, const char *parent) {
    if (path_is_url(parent)) {
        check_bucket(doctor, parent);
        return;
    }
    struct buffer whole = {0};
    path_spell_out(&whole, parent);
    buffer_print(&doctor->folder, "%s/dcpd-doctor-XXXXXX", buffer_text(&whole));
    struct store *folder = !doctor->folder.failed && mkdtemp((char *)doctor->folder.at)
                               ? open_store(buffer_text(&doctor->folder))
                               : NULL;
    if (!folder) {
        doctor_report(
            doctor, "folder", VERDICT_FAULT,
            "name a folder that this user can write to, as in `dcpctl doctor /checkpoints`",
            "cannot make a folder in %s: %s", buffer_text(&whole), strerror(errno));
        buffer_free(&doctor->folder);
    } else {
        check_abilities(doctor, folder, buffer_text(&whole));
        check_direct(doctor, folder);
        store_unref(folder);
    }
    buffer_free(&whole);
}

static uint64_t word_at(size_t index) {
    return (index + 1) * 0x9e3779b97f4a7c15;
}

/* Times two saves and a load. Only the second save counts, since the first also touches the
 * daemon's memory for the first time. */
static int time_transfers(struct doctor *doctor, uint64_t *words, uint64_t size, uint64_t *rates) {
    _Atomic uint64_t done = 0, total = 3 * size;
    struct progress progress = {.doing = "timing storage", .done = &done, .total = &total};
    progress_start(&progress);
    int r = 0;
    for (size_t turn = 0; r == 0 && turn < 3; turn++, done += size) {
        bool save = turn < 2;
        for (size_t i = 0; i < size / sizeof *words; i++)
            words[i] = save ? word_at(i) : 0;
        uint64_t start = now_us();
        r = doctor_transfer(doctor, save, words, size, DCP_HOST);
        rates[!save] = (uint64_t)((double)size * 1e6 / (double)(now_us() - start + 1));
    }
    progress_end(&progress);
    return r;
}

void check_speed(struct doctor *doctor, uint64_t size) {
    uint64_t *words = doctor->client && doctor->folder.count ? malloc(size) : NULL, rates[2] = {0};
    if (!words) {
        doctor_report(doctor, "disk speed", VERDICT_SKIPPED, NULL,
                      "it needs a daemon, a folder and %s of memory", show_size(size).text);
        return;
    }
    int r = time_transfers(doctor, words, size, rates);
    bool same = true;
    for (size_t i = 0; r == 0 && i < size / sizeof *words; i++)
        same &= words[i] == word_at(i);
    free(words);
    /* A small save spends its time in syncs, so its rate says nothing. */
    bool slow = size >= 64 * MIB && MIN(rates[0], rates[1]) < SLOW;
    if (r < 0)
        doctor_report(doctor, "disk speed", VERDICT_FAULT,
                      "correct what is named, or choose another folder; the daemon's log says more",
                      "%s", dcp_last_error());
    else if (!same)
        doctor_report(doctor, "disk speed", VERDICT_FAULT,
                      "train nothing on this node until its memory has been tested",
                      "a load gave other bytes than were saved");
    else
        doctor_report(doctor, "disk speed", slow ? VERDICT_WARNING : VERDICT_OK,
                      slow ? "use faster storage, or save seldom and take snapshots (memory_every)"
                           : NULL,
                      "%s was saved at %s/s and loaded at %s/s", show_size(size).text,
                      show_size(rates[0]).text, show_size(rates[1]).text);
}

void remove_folder(struct doctor *doctor) {
    const char *path = buffer_text(&doctor->folder);
    struct store *folder = *path ? open_store(path) : NULL;
    struct blobs names = {0};
    if (folder) {
        store_list(folder, &names);
        for (size_t i = 0; i < blobs_count(&names); i++)
            store_remove(folder, listed_name(&names, i), NULL);
        store_unref(folder);
        if (!path_is_url(path))
            rmdir(path);
    }
    blobs_free(&names);
    buffer_free(&doctor->folder);
}
