#include "daemon/member/part.h"

#include <unistd.h>

#include "common/base/closer.h"
#include "common/base/machine.h"
#include "common/store/folder_message.h"
#include "common/tensor/value.h"
#include "daemon/member/account.h"
#include "daemon/member/post.h"
#include "daemon/member/rooted.h"
#include "daemon/member/steering.h"
#include "daemon/member/store_probe.h"
#include "daemon/member/streams.h"
#include "daemon/snapshot/memory_store.h"

struct part *part_new(struct job *job, uint64_t sequence) {
    struct part *part = calloc(1, sizeof *part);
    if (!part)
        return NULL;
    part->job = job;
    part->sequence = sequence;
    part->times.called = now_us();
    part->progress_ms = now_ms();
    part->culprit = -1;
    TAILQ_INSERT_TAIL(&job->parts, part, link);
    job->part_count++;
    return part;
}

void part_free(struct part *part) {
    TAILQ_REMOVE(&part->job->parts, part, link);
    part->job->part_count--;
    buffer_free(&part->missed_path);
    free(part);
}

void part_report(struct part *part, Pb__Report *report) {
    report->sequence = part->sequence;
    if (!part->job->abandoned)
        post_report(part->job, report);
}

void part_fail(struct part *part, const struct error *cause) {
    if (part->failed || part->ended)
        return;
    part->failed = true;
    part->error = *cause;
    part->progress_ms = now_ms();
    Pb__Failure failure = error_to_message(cause);
    Pb__Report report = PB__REPORT__INIT;
    report.kind = PB__REPORT__KIND__FAILED;
    report.failure = &failure;
    part_report(part, &report);
}

void part_fail_for_memory(struct part *part) {
    struct error err;
    (void)error_memory(&err);
    part_fail(part, &err);
}

static void blame(struct part *part, uint32_t rank, const struct error *cause) {
    if (!part->failed)
        part->culprit = rank;
    part_fail(part, cause);
}

void part_fail_for_rank(struct part *part, uint32_t rank, const struct error *cause) {
    struct error err = *cause;
    if (part->job->world_size > 1)
        error_prefix(&err, "rank %u", rank);
    blame(part, rank, &err);
}

static int check_values(struct call *call, struct error *err) {
    bool sound = blobs_view(call->message->call->save->values, &call->values) &&
                 blobs_count(&call->values) == call->layout->value_count;
    for (size_t i = 0; sound && i < blobs_count(&call->values); i++)
        sound = value_is_valid(blobs_get(&call->values, i));
    return sound ? 0 : error_set(err, -EBADMSG, "a value is malformed");
}

/* Takes the descriptor. */
static int accept_call(struct part *part, struct call *call, int descriptor, struct error *err) {
    const Pb__Call *message = call->message->call;
    const struct part_kind *kind = message->kind_case == PB__CALL__KIND_LOAD   ? &part_load
                                   : message->kind_case == PB__CALL__KIND_SAVE ? &part_save
                                                                               : &part_resume;
    if (!part->kind) {
        int r =
            turn_open(&part->turn, &part->job->daemon->folders, message->folder, descriptor, err);
        if (r < 0)
            return r;
        part->kind = kind;
        part->root = message->root;
        if (kind == &part_load && (r = memory_store_for_turn(part->job, &part->turn, err)) < 0)
            return r;
    } else if (turn_is_for(&part->turn, message->folder) && message->folder->confined &&
               !turn_is_for_snapshot(&part->turn)) {
        /* If any rank is confined, the round is. */
        struct store *unconfined = part->turn.store;
        if (store_from_message(message->folder, descriptor, &part->turn.store, err) < 0)
            return error_code(err);
        store_unref(unconfined);
    } else {
        close_in_background(descriptor);
    }
    if (kind != part->kind || !turn_is_for(&part->turn, message->folder))
        return error_set(err, -EINVAL,
                         "it called a %s of %s while another rank called a %s of %s; every rank "
                         "must make the same calls, or pass no_dist=True to act alone",
                         kind->name,
                         message->folder ? show_text(from_binary(message->folder->path)).text : "?",
                         part->kind->name, part->turn.store->path);
    if (rooted_accept(part, call, err) < 0)
        return error_code(err);
    part->created_levels = MAX(part->created_levels, MIN(message->folder->created, 256));
    return kind == &part_save ? check_values(call, err) : 0;
}

/* A node that is silent has had its time. One that is stopping may take long over its flush, which
 * only a root's checkpoints wait for. */
static bool is_worth_repeating(const struct part *part) {
    const struct job *job = part->job;
    if (!job->interrupted || part->planned || part->error.code == -ETIMEDOUT)
        return false;
    return part->root ? !rooted_in_memory(part) || part->error.code != -ESHUTDOWN
                      : !job->daemon->stopping;
}

static void answer(struct part *part, struct trainer *trainer, uint64_t request, size_t call) {
    Pb__Outcome outcome = PB__OUTCOME__INIT;
    struct outcome_parts scratch;
    outcome.sequence = part->sequence;
    struct job *job = part->job;
    outcome.interrupted =
        part->failed && job->complete && (job->interrupted || part->sequence < job->first_sequence);
    outcome.again = outcome.interrupted && is_worth_repeating(part);
    bool warns = !part->failed && part->kind == &part_save;
    if (!part->failed)
        part->kind->outcome(part, call, &outcome, &scratch);
    if (warns)
        outcome.save->warnings = to_binary(buffer_span(&job->warnings));
    trainer_answer(trainer, request, &outcome, part->failed ? &part->error : NULL);
    if (warns)
        buffer_free(&job->warnings);
}

void part_add_call(struct part *part, struct trainer *trainer, Pb__ToDaemon *message,
                   int descriptor, struct shared_layout *layout, const struct error *refusal) {
    struct job *job = part->job;
    struct error err;
    struct call *call = part->ended ? NULL : calloc(1, sizeof *call);
    if (!call || !vec_push(&part->calls, call)) {
        part_fail_for_memory(part);
        answer(part, trainer, message->request, 0);
        free(call);
        message_free(message);
        close_in_background(descriptor);
        part_advance(part);
        return;
    }
    *call = (struct call){.part = part,
                          .trainer = trainer,
                          .rank = trainer->rank,
                          .called_us = now_us(),
                          .message = message,
                          .gpu_socket = -1,
                          .layout = layout ? shared_layout_ref(layout) : NULL};
    for (size_t i = part->calls.count - 1; i && part->calls.at[i - 1]->rank > call->rank; i--) {
        part->calls.at[i] = part->calls.at[i - 1];
        part->calls.at[i - 1] = call;
    }

    if (refusal) {
        part_fail_for_rank(part, call->rank, refusal);
        close_in_background(descriptor);
    } else if (accept_call(part, call, descriptor, &err) < 0) {
        part_fail_for_rank(part, call->rank, &err);
    }
    if (job->daemon->stopping)
        part_fail(part, &(struct error){-ESHUTDOWN, "dcpd is shutting down"});
    if (part->sequence >= job->broken_from)
        part_fail(part, &job->broken);
    part_advance(part);
}

static struct call *call_of(const struct part *part, const struct trainer *trainer) {
    for (size_t i = 0; i < part->calls.count; i++)
        if (part->calls.at[i]->trainer == trainer)
            return part->calls.at[i];
    return NULL;
}

void part_attach(struct part *part, const struct trainer *trainer, struct attachments attachments) {
    struct call *call = part && !part->retired ? call_of(part, trainer) : NULL;
    if (call && part->kind == &part_save && !part->export)
        part->export = attachments.export;
    else
        export_free(attachments.export);
    if (call && call->gpu_socket < 0)
        call->gpu_socket = attachments.gpu_socket;
    else if (attachments.gpu_socket >= 0)
        close(attachments.gpu_socket);
}

/* Whether the round can no longer be harmed by what happens to this rank. */
static bool has_done_its_share(const struct part *part, const struct call *call) {
    return part->streams && call_is_copied(call);
}

void part_cancel_call(struct part *part, const struct trainer *trainer, uint64_t request,
                      const struct error *cause) {
    struct call *call = call_of(part, trainer);
    if (call && call->message->request == request && !has_done_its_share(part, call))
        part_fail_for_rank(part, call->rank, cause);
}

bool part_confirm_call(struct part *part, const struct trainer *trainer, uint64_t request) {
    struct call *call = call_of(part, trainer);
    if (!call || call->message->request != request)
        return false;
    call->confirmed = call->told_copied;
    part_advance(part);
    return true;
}

void part_drop_trainer(struct part *part, const struct trainer *trainer,
                       const struct error *cause) {
    struct call *call = call_of(part, trainer);
    if (!call)
        return;
    if (!has_done_its_share(part, call))
        blame(part, call->rank, cause);
    port_abandon(&call->host);
    call->trainer = NULL;
}

static void tell_staged(const struct part *part) {
    Pb__Staged staged = PB__STAGED__INIT;
    staged.sequence = part->sequence;
    for (size_t i = 0; i < part->calls.count; i++) {
        const struct call *call = part->calls.at[i];
        if (call->trainer)
            channel_send(call->trainer->copier.channel,
                         FROM_DAEMON(call->message->request, STAGED, staged, &staged), -1);
    }
}

void part_obey(struct part *part, const Pb__Order *order) {
    if (part->ended)
        return;
    part->progress_ms = now_ms();
    if (order->failure) {
        /* The coordinator's cause replaces this node's, so that every rank has the same. */
        error_from_message(order->failure, &part->error);
        part->failed = part->aborted = true;
        if (!part->missed_path.count && order->missed_path.len)
            buffer_add(&part->missed_path, order->missed_path.data, order->missed_path.len);
    }
    if (!order->failure && part->ready && order->kind != PB__ORDER__KIND__BEGUN)
        part->kind->hear(part, order);
    if (order->kind == PB__ORDER__KIND__END && (part->aborted || part->finished)) {
        /* A failure here after this node had finished did not stop the commit. */
        part->failed = part->aborted;
        part->times.ended = now_us();
        part->ended = true;
    } else if (part->failed) {
        /* The abort is on its way. */
    } else if (order->kind == PB__ORDER__KIND__PLAN && part->joined && !part->planned) {
        part->planned = true;
        part->times.planned = now_us();
        checkpoint_id_read(&part->id, from_binary(order->checkpoint_id));
        if (rooted_claims(part) && !part->job->vault)
            part_fail(part, &(struct error){-ECANCELED, "the root was closed during the call"});
        else
            part->kind->start(part, order);
    } else if (order->kind == PB__ORDER__KIND__BEGUN) {
        part->publication.begun_elsewhere = true;
    } else if (order->kind == PB__ORDER__KIND__ALL_READY && part->ready && !part->all_ready) {
        part->all_ready = true;
        part->times.staged = now_us();
        if (part->kind == &part_save) {
            tell_staged(part);
            account_staged(part);
        }
    }
    part_advance(part);
}

static void turn_granted(struct turn *turn) {
    struct part *part = CONTAINER_OF(turn, struct part, turn);
    part->progress_ms = now_ms();
    part_advance(part);
}

static void join(struct part *part) {
    struct job *job = part->job;
    if (!part->gathered && job->complete && part->calls.count == job->ranks.count) {
        part->gathered = true;
        part->progress_ms = now_ms();
        turn_queue(&part->turn, part->kind == &part_save && !rooted_in_memory(part), turn_granted);
    }
    /* A save needs its turn only to commit. */
    if (!part->gathered || (part->kind == &part_load && !part->turn.held) ||
        !store_probe_may_join(part) || !rooted_may_join(part))
        return;
    Pb__Report report = PB__REPORT__INIT;
    struct buffer scratch = {0};
    struct error err;
    report.kind = PB__REPORT__KIND__JOINED;
    report.path = part->calls.at[0]->message->call->folder->path;
    part->joined = part->kind->join(part, &report, &scratch, &err) == 0 &&
                   rooted_join(part, &report, &err) == 0;
    if (!part->joined)
        part_fail(part, &err);
    buffer_free(&scratch);
}

static void retire(struct part *part) {
    account_close(part);
    rooted_retire(part);
    streams_free(part);
    if (part->kind)
        part->kind->release(part);
    for (size_t i = 0; i < part->calls.count; i++) {
        if (part->calls.at[i]->gpu_socket >= 0)
            close(part->calls.at[i]->gpu_socket);
        free(part->calls.at[i]->gpu_refusal);
        delegation_free(&part->calls.at[i]->delegation);
        message_free(part->calls.at[i]->message);
        shared_layout_unref(part->calls.at[i]->layout);
        free(part->calls.at[i]);
    }
    vec_free(&part->calls);
    turn_close(&part->turn);
    export_free(part->export);
    buffer_free(&part->names);
    part->root = NULL;
    part->retired = true;
    rooted_wake(part->job->daemon);
}

static void advance_once(struct part *part) {
    if (part->sequence < part->job->first_sequence && !part->ended) {
        error_format(&part->error, -ECONNRESET, 0,
                     "a daemon of the job was restarted during this call; call again");
        part->failed = part->aborted = part->stopped = part->ended = true;
    }
    if (part->job->abandoned && part->failed)
        part->aborted = true;
    if (!part->failed && !part->joined)
        join(part);
    if (!part->failed && part->streams) {
        streams_advance(part);
        if (!part->failed)
            part->kind->report(part);
    }
    part->task.cancelled = part->aborted;
    if (part->aborted && part->load)
        load_interrupt(part->load);
    bool quiet =
        !part->working && (!part->aborted || (streams_stop(part) && publication_cancel(part)));
    if (part->aborted && quiet && !part->stopped) {
        part->stopped = true;
        Pb__Report report = PB__REPORT__INIT;
        report.kind = PB__REPORT__KIND__STOPPED;
        part_report(part, &report);
    }
    if (part->aborted && part->job->abandoned)
        part->ended = true;
    if (!part->ended)
        return;
    for (size_t i = 0; i < part->calls.count; i++) {
        struct call *call = part->calls.at[i];
        /* The trainer may free GPU memory once it is answered, so the worker must have let go. */
        if (call->trainer && call->gpu.state != PORT_OPEN) {
            answer(part, call->trainer, call->message->request, i);
            call->trainer = NULL;
        }
    }
    steering_part_ended(part);
    /* Storage that hangs must not keep the folder from later rounds. */
    turn_leave(&part->turn);
    if (quiet)
        retire(part);
}

void part_advance(struct part *part) {
    part->again = true;
    if (part->advancing)
        return;
    part->advancing = true;
    while (part->again && !part->retired) {
        part->again = false;
        advance_once(part);
    }
    part->advancing = false;
}

static void report_late(struct part *part) {
    vec_u32 absent = {0};
    const vec_u32 *ranks = &part->job->ranks;
    for (size_t i = 0; i < ranks->count; i++) {
        bool called = false;
        for (size_t c = 0; c < part->calls.count; c++)
            called |= part->calls.at[c]->rank == ranks->at[i];
        if (!called && !vec_push(&absent, ranks->at[i]))
            break;
    }
    Pb__Report report = PB__REPORT__INIT;
    report.kind = PB__REPORT__KIND__LATE;
    report.ranks = absent.at;
    report.n_ranks = absent.count;
    report.path = part->calls.at[0]->message->call->folder->path;
    part->failed = true;
    part->progress_ms = now_ms();
    part->culprit = absent.count ? (int64_t)absent.at[0] : -1;
    error_format(&part->error, -ETIMEDOUT, 0, "not every rank called in time");
    part_report(part, &report);
    vec_free(&absent);
}

/* Such a save also holds the memory that later ones wait for. Rank 0's node keeps its deadline. */
static bool follows_other_node(const struct part *part) {
    const struct part *other;
    TAILQ_FOREACH(other, &part->job->parts, link)
        if (other->sequence <= part->sequence && !other->failed &&
            publication_awaits_other_node(other))
            return true;
    return false;
}

/* What this node is waiting for, if that is its own affair, and since when. Only the progress of
 * what it waits for counts. */
static const char *waiting_for(const struct part *part, uint64_t *since, struct shown *scratch) {
    *since = part->progress_ms;
    if (part->awaiting) {
        *since = MAX(*since, rooted_progress_ms(part));
        return part->awaiting;
    }
    if (part->memory.waiting) {
        *since = MAX(*since, part->job->progress_ms);
        return follows_other_node(part) ? NULL : "memory that other saves hold (--memory)";
    }
    bool own_work = part->working || (part->streams && !streams_done(part));
    if (!part->turn.held && !own_work) {
        *since = MAX(*since, MAX(part->job->progress_ms, turn_progress_ms(&part->turn)));
        return "an earlier save or load of that folder";
    }
    if (!own_work || (part->kind == &part_load && part->ready && !part->all_ready))
        return NULL;
    const char *rank = streams_blame_rank(part, scratch);
    return rank || publication_awaits_other_node(part) ? rank : "storage";
}

static bool awaits_a_rank(const struct part *part) {
    const struct trainer *trainer;
    TAILQ_FOREACH(trainer, &part->job->trainers, link)
        if (trainer->next_sequence <= part->sequence)
            return true;
    return !part->job->complete;
}

void part_tick(struct part *part, uint64_t now) {
    if (part->retired && !awaits_a_rank(part)) {
        part_free(part);
        return;
    }
    if (part->ended || (part->job->rejoined && !part->job->complete))
        return;
    uint64_t since = part->progress_ms, timeout = part->job->timeout_ms;
    if (part->failed) {
        /* The coordinator should have ended it by now, and cannot commit without this node. */
        if (!part->finished && now >= since + 2 * timeout + part->job->silence_ms) {
            part->aborted = part->ended = true;
            part_advance(part);
        }
        return;
    }
    if (part->kind == &part_load && part->streams)
        streams_tell_progress(part);
    struct shown scratch;
    const char *what = part->gathered ? waiting_for(part, &since, &scratch) : "ranks";
    if (!what || now < since + timeout)
        return;
    if (!part->gathered) {
        report_late(part);
        return;
    }
    struct error err;
    error_format(&err, -ETIMEDOUT, 0,
                 "the %s of %s made no progress for %s, waiting for %s; see to that, or raise "
                 "DCPD_TIMEOUT",
                 part->kind->name, part->turn.store->path, show_duration(timeout).text, what);
    part_fail(part, &err);
}
