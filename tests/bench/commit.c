/* Times the commit of a checkpoint in a root whose storage takes 10 ms for each operation on names,
 * and for each 128 names of a listing. The files are in place, as after the last node's report.
 * Prints the seconds until the manifest is published, and until the save is durable.
 *
 *     commit-bench FOLDER FILES */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/repo/checkpoint.h"
#include "common/repo/root.h"
#include "common/store/posix.h"
#include "common/tensor/piece.h"

#define REAL linux_file_system

enum {
    OPERATION_US = 10000,
    NAMES_PER_OPERATION = 128,
};

static uint64_t published_us;

static int slow_open(int folder, const char *name, unsigned flags, mode_t mode) {
    usleep(OPERATION_US);
    return REAL.open(folder, name, flags, mode);
}

static int slow_rename(int folder, const char *from, const char *to) {
    usleep(OPERATION_US);
    int r = REAL.rename(folder, from, to);
    if (strcmp(to, MANIFEST_NAME) == 0)
        published_us = now_us();
    return r;
}

static int slow_remove(int folder, const char *name) {
    usleep(OPERATION_US);
    return REAL.remove(folder, name);
}

static void slow_refresh(int folder, const char *name) {
    usleep(OPERATION_US);
    REAL.refresh(folder, name);
}

static int slow_list(int folder, struct blobs *names) {
    int r = REAL.list(folder, names);
    usleep(OPERATION_US * (useconds_t)(1 + blobs_count(names) / NAMES_PER_OPERATION));
    return r;
}

static int slow_sync_folder(int folder, unsigned levels_up) {
    usleep(OPERATION_US);
    return REAL.sync_folder(folder, levels_up);
}

static void check(int result, const struct error *err) {
    if (result >= 0)
        return;
    fprintf(stderr, "commit-bench: %s\n", err ? err->message : strerror(-result));
    exit(1);
}

int main(int argc, char **argv) {
    static const atomic_bool never;
    check(argc == 3 ? 0 : -EINVAL, NULL);
    struct file_system slow = REAL;
    slow.open = slow_open;
    slow.rename = slow_rename;
    slow.remove = slow_remove;
    slow.refresh = slow_refresh;
    slow.list = slow_list;
    slow.sync_folder = slow_sync_folder;
    struct root_lease lease = {.root = posix_store_new(open(argv[1], O_RDONLY), argv[1],
                                                       (struct posix_options){0600, false, &slow})};
    struct checkpoint_id tag = {random_u64(), 1};
    struct store *folder = NULL;
    struct commit *commit = NULL;
    struct error err;
    check(lease_acquire(&lease, &(struct lease_request){.cancelled = &never}, &err), &err);
    check(root_open_step(lease.root, 1, FOLDER_CREATE, &folder, &err), &err);
    check(commit_begin(folder, &checkpoint_format, tag, &lease, &commit, &err), &err);

    uint32_t count = (uint32_t)strtoul(argv[2], NULL, 10);
    struct planned_file *files = new_array(count, sizeof *files);
    check(files ? 0 : -ENOMEM, NULL);
    for (uint32_t rank = 0; rank < count; rank++) {
        files[rank].rank = rank;
        int file = REAL.open(posix_store_descriptor(folder), shard_name(tag, rank, 0, 0, 1).text,
                             OPEN_CREATE, 0600);
        check(file < 0 ? file : REAL.close(file), NULL);
    }
    check(REAL.sync_folder(posix_store_descriptor(folder), 0), NULL);

    struct plan_sections sections = {0};
    struct blobs values = {0};
    Pb__Files listed = PB__FILES__INIT;
    struct checkpoint_contents contents = {
        files, count, {tag, count, BLOCK_SIZE_DEFAULT, &sections, &listed, &values}, NULL, 2};
    uint64_t start_us = now_us();
    check(checkpoint_commit(commit, &contents, &err), &err);
    printf("{\"published\": %f, \"durable\": %f}\n", (double)(published_us - start_us) / 1e6,
           (double)(now_us() - start_us) / 1e6);
    free(files);
    commit_free(commit);
    store_unref(folder);
    store_unref(lease.root);
    return 0;
}
