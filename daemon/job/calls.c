#include "daemon/job/calls.h"

#include <unistd.h>

#include "common/base/closer.h"
#include "common/base/machine.h"
#include "common/format/root_names.h"
#include "common/store/folder_message.h"
#include "common/tensor/value.h"
#include "daemon/job/root_access.h"
#include "daemon/job/save.h"
#include "daemon/job/save_trigger.h"
#include "daemon/job/streams.h"
#include "daemon/snapshot/memory_store.h"

/* The step that a folder is named after, or -1. */
static int64_t step_of_folder(const struct store *folder) {
    const char *slash = strrchr(folder->path, '/');
    return slash ? step_of_name(slash + 1) : -1;
}

/* The first call that is accepted sets the round's kind and folder. Takes the descriptor. */
static int open_round(struct round *round, const struct round_ops *ops, const Pb__Call *call,
                      int descriptor, struct error *err) {
    int r = folder_access_open(&round->folder, round->job->jobs->folders, call->folder, descriptor,
                               err);
    if (r < 0)
        return r;
    if (!ops->open(round)) {
        folder_access_close(&round->folder);
        return error_memory(err);
    }
    round->ops = ops;
    round->core.kind = ops->kind;
    round->core.path = from_binary(call->folder->path);
    round->core.root = call->root;
    round->core.step = call->root ? call->root->step : step_of_folder(round->folder.store);
    return ops == &load_ops ? memory_store_substitute(job_cache(round->job), &round->folder, err)
                            : 0;
}

/* If any rank is confined to the --root folders, the whole round is. Takes the descriptor. */
static int confine_round(struct round *round, const Pb__Folder *folder, int descriptor,
                         struct error *err) {
    if (!folder_access_is_for(&round->folder, folder) || !folder->confined ||
        folder_access_is_for_snapshot(&round->folder)) {
        close_in_background(descriptor);
        return 0;
    }
    struct store *unconfined = round->folder.store;
    int r = store_from_message(folder, descriptor, &round->folder.store, err);
    if (r == 0)
        store_unref(unconfined);
    return r;
}

static int check_values(struct call *call, struct error *err) {
    bool valid = blobs_view(call->body->save->values, &call->values) &&
                 blobs_count(&call->values) == call->layout->value_count;
    for (size_t i = 0; valid && i < blobs_count(&call->values); i++)
        valid = value_is_valid(blobs_get(&call->values, i));
    return valid ? 0 : error_set(err, -EBADMSG, "a value is malformed");
}

/* Takes the descriptor. */
static int accept_call(struct round *round, struct call *call, int descriptor, struct error *err) {
    const Pb__Call *body = call->body;
    const struct round_ops *ops = body->kind_case == PB__CALL__KIND_LOAD   ? &load_ops
                                  : body->kind_case == PB__CALL__KIND_SAVE ? &save_ops
                                                                           : &resume_ops;
    int r = round->ops ? confine_round(round, body->folder, descriptor, err)
                       : open_round(round, ops, body, descriptor, err);
    if (r < 0)
        return r;
    if (ops != round->ops || !folder_access_is_for(&round->folder, body->folder))
        return error_set(err, -EINVAL,
                         "it called a %s of %s while another rank called a %s of %s; every rank "
                         "must make the same calls, or pass no_dist=True to act alone",
                         ops->name, show_text(from_binary(body->folder->path)).text,
                         round->ops->name, round->folder.store->path);
    r = root_access_check_call(round, call, err);
    return r == 0 && ops == &save_ops ? check_values(call, err) : r;
}

/* Returns NULL if memory runs out. Otherwise the call owns the message and the GPU socket. */
static struct call *add_call(struct round *round, struct trainer *trainer,
                             const struct incoming_call *incoming) {
    struct call *call = malloc(sizeof *call);
    if (!call || !vec_push(&round->calls, call)) {
        free(call);
        return NULL;
    }
    *call = (struct call){.round = round,
                          .trainer = trainer,
                          .rank = trainer->rank,
                          .called_us = now_us(),
                          .message = incoming->message,
                          .body = incoming->message->call,
                          .gpu_socket = incoming->gpu_socket,
                          .layout = incoming->layout ? shared_layout_ref(incoming->layout) : NULL};
    for (size_t i = round->calls.count - 1; i && round->calls.at[i - 1]->rank > call->rank; i--) {
        round->calls.at[i] = round->calls.at[i - 1];
        round->calls.at[i - 1] = call;
    }
    return call;
}

/* Answers a call with a failure, because its round has already failed or memory has run out.
 * `round` may be NULL. */
static void reject(struct trainer *trainer, struct round *round, uint64_t sequence,
                   const struct incoming_call *incoming) {
    struct error err;
    (void)error_memory(&err);
    Pb__Outcome outcome = PB__OUTCOME__INIT;
    outcome.sequence = sequence;
    if (round) {
        round_fail(round, &err);
        member_round_mark_outcome(&round->core, &outcome);
    }
    trainer_answer(trainer, incoming->message->request, outcome,
                   round && round_has_failed(round) ? &round->core.error : &err);
    message_free(incoming->message);
    export_free(incoming->export);
    close_in_background(incoming->folder);
    if (incoming->gpu_socket >= 0)
        close(incoming->gpu_socket);
}

void calls_receive(struct trainer *trainer, struct incoming_call incoming) {
    const Pb__Call *body = incoming.message->call;
    uint64_t sequence = body->sequence;
    struct member_round *core =
        member_round_for_call(&trainer->job->member, trainer->rank, &sequence,
                              body->folder ? from_binary(body->folder->path) : (struct span){0});
    if (body->requested)
        save_trigger_called(trainer->job, sequence, body->step);
    struct round *round = core ? round_of(core) : NULL;
    struct call *call =
        round && !member_round_has_outcome(core) ? add_call(round, trainer, &incoming) : NULL;
    if (!call) {
        reject(trainer, round, sequence, &incoming);
        return;
    }

    struct error err;
    int r = incoming.refusal ? error_copy(&err, incoming.refusal)
            : !body->folder  ? error_set(&err, -EBADMSG, "a request came without its folder")
                             : 0;
    if (r < 0)
        close_in_background(incoming.folder);
    else
        r = accept_call(round, call, incoming.folder, &err);
    if (r < 0) {
        round_fail_for_rank(round, call->rank, &err);
        export_free(incoming.export);
    } else if (round->ops == &save_ops) {
        save_add_call(round->save, body->folder->created, incoming.export);
    }
    member_round_count_call(core, call->rank);
}

static struct call *find_call(const struct member_round *core, const struct trainer *trainer) {
    const struct round *round = round_of(core);
    for (size_t i = 0; i < round->calls.count; i++)
        if (round->calls.at[i]->trainer == trainer)
            return round->calls.at[i];
    return NULL;
}

/* Whether the round can no longer be harmed by what happens to the call's rank. */
static bool has_done_its_share(const struct call *call) {
    return call->round->streams.at && call_is_copied(call);
}

void calls_cancel(const struct trainer *trainer, uint64_t request, const struct error *cause) {
    struct member_round *each;
    ROUNDS_FOREACH(each, trainer->job) {
        struct call *call = find_call(each, trainer);
        if (call && call->message->request == request && !has_done_its_share(call))
            round_fail_for_rank(call->round, call->rank, cause);
    }
}

void calls_confirm(const struct trainer *trainer, uint64_t request) {
    struct member_round *each;
    ROUNDS_FOREACH(each, trainer->job) {
        struct call *call = find_call(each, trainer);
        if (call && call->message->request == request && call->lazy_phase == LAZY_CHECKING) {
            call->lazy_phase = LAZY_CONFIRMED;
            round_wake(call->round);
        }
    }
}

void calls_drop_trainer(const struct trainer *trainer, const struct error *cause) {
    struct member_round *each;
    ROUNDS_FOREACH(each, trainer->job) {
        struct call *call = find_call(each, trainer);
        if (!call)
            continue;
        if (!has_done_its_share(call))
            member_round_fail(each, call->rank, cause);
        copy_session_abandon(&call->host);
        call->trainer = NULL;
    }
}

void call_send(const struct call *call, const Pb__FromDaemon *message) {
    if (call->trainer)
        channel_send(call->trainer->process.channel, message, -1);
}

void calls_answer(struct round *round) {
    for (size_t i = 0; i < round->calls.count; i++) {
        struct call *call = round->calls.at[i];
        /* A trainer may free GPU memory once it is answered, so the CUDA worker must have let go.
         */
        if (!call->trainer || call->gpu.state == SESSION_OPEN)
            continue;
        struct outcome_parts parts;
        bool failed = round_has_failed(round);
        Pb__Outcome outcome =
            failed ? (Pb__Outcome)PB__OUTCOME__INIT : round->ops->outcome(round, i, &parts);
        member_round_mark_outcome(&round->core, &outcome);
        trainer_answer(call->trainer, call->message->request, outcome,
                       failed ? &round->core.error : NULL);
        call->trainer = NULL;
        /* One rank gets the job's warnings. */
        if (outcome.result_case == PB__OUTCOME__RESULT_SAVE)
            buffer_free(&round->job->member.warnings);
    }
}

void calls_free(struct round *round) {
    for (size_t i = 0; i < round->calls.count; i++) {
        struct call *call = round->calls.at[i];
        if (call->gpu_socket >= 0)
            close(call->gpu_socket);
        free(call->gpu_refusal);
        rank_checks_free(&call->stream_checks);
        message_free(call->message);
        shared_layout_unref(call->layout);
        free(call);
    }
    vec_free(&round->calls);
}
