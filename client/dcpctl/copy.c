#include "common/repo/copy.h"

#include <signal.h>
#include <stdio.h>

#include "client/dcpctl/commands.h"
#include "client/dcpctl/output.h"
#include "client/dcpctl/progress.h"
#include "client/lib/folder.h"
#include "common/repo/cleanup.h"
#include "common/repo/open.h"
#include "common/repo/root.h"
#include "common/source/native.h"

static struct copy_progress progress;

struct totals {
    size_t copied, present, left_out;
};

/* A cancelled copy removes its unfinished files. A second signal ends the program at once. */
static void interrupt(int signal) {
    (void)signal;
    progress.cancelled = true;
}

static int copy_one(struct store *from, struct store *to, const struct blobs *pins,
                    struct totals *totals, struct error *err) {
    struct object *kept = checkpoint_keep(from);
    int r = checkpoint_copy(from, to, pins, &progress, err);
    object_close(kept);
    totals->copied += r > 0;
    totals->present += r == 0;
    return MIN(r, 0);
}

static int copy_step(struct store *root, struct stored_step step, struct store *target,
                     struct intern *pins, struct totals *totals, struct error *err) {
    struct store *from = NULL, *to = NULL;
    struct blobs names = {0};
    struct step_marks marks = {0};
    int r = root_open_step(root, step.step, 0, &from, err);
    if (r == 0 && (r = list_folder(from, &names, err)) == 0 &&
        !step_marks_read(&marks, step, &names, pins))
        r = error_memory(err);
    if (r == 0 && (step.kind == STEP_TORCH_DCP || marks.damaged)) {
        fprintf(stderr, "dcpctl: %s is %s, and is left out\n", from->path,
                marks.damaged ? "damaged" : "PyTorch's");
        totals->left_out++;
    } else if (r == 0 && (r = root_open_step(target, step.step, FOLDER_CREATE, &to, err)) == 0) {
        r = copy_one(from, to, &marks.pins, totals, err);
    }
    blobs_free(&marks.pins);
    blobs_free(&names);
    store_unref(from);
    store_unref(to);
    return r;
}

/* Copies the newest step first, since that is the one that a resume needs. */
static int copy_root(struct store *root, const vec_steps *steps, struct store *target,
                     struct totals *totals, struct error *err) {
    struct intern pins = {0};
    int r = 0;
    for (size_t i = steps->count; r == 0 && i--;)
        if (steps->at[i].kind != STEP_ABSENT)
            r = copy_step(root, steps->at[i], target, &pins, totals, err);
    intern_free(&pins);
    return r;
}

static int report(const struct arguments *arguments, const struct store *target,
                  struct totals totals, struct error *err) {
    if (arguments->json)
        return json_print(json_pack("{sI sI sI sI}", "copied", (json_int_t)totals.copied, "present",
                                    (json_int_t)totals.present, "left_out",
                                    (json_int_t)totals.left_out, "bytes",
                                    (json_int_t)progress.done),
                          err);
    printf("checkpoints copied to %s: %zu, with %s; there already: %zu\n", target->path,
           totals.copied, show_size(progress.done).text, totals.present);
    return 0;
}

int command_copy(const struct arguments *arguments, struct store *source, struct error *err) {
    struct checkpoint_stamp stamp;
    struct store *target = NULL;
    struct totals totals = {0};
    vec_steps steps = {0};
    int r = native_stamp(source, &stamp, err);
    bool is_root = r == -ENOENT;
    if (is_root && (r = root_scan(source, &steps, err)) == 0 &&
        steps_newest(&steps, INT64_MAX).step < 0)
        r = error_set(
            err, -ENOENT,
            "%s is neither a checkpoint of dcpd's nor a root; `dcpctl export` takes other kinds",
            source->path);
    if (r == 0 && (r = folder_create_store(arguments->words.at[2], &target, err)) == 0) {
        struct sigaction action = {.sa_handler = interrupt, .sa_flags = SA_RESETHAND};
        sigaction(SIGINT, &action, NULL);
        sigaction(SIGTERM, &action, NULL);
        struct progress bar = {
            .doing = "copying", .done = &progress.done, .total = &progress.total};
        progress_start(&bar);
        r = is_root ? copy_root(source, &steps, target, &totals, err)
                    : copy_one(source, target, &(struct blobs){0}, &totals, err);
        progress_end(&bar);
    }
    if (r == 0)
        r = report(arguments, target, totals, err);
    vec_free(&steps);
    store_unref(target);
    return r == 0 && totals.left_out ? EXIT_FAILURE : r;
}
