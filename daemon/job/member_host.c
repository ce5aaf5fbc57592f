#include "daemon/job/member_host.h"

#include <stdio.h>

#include "common/base/machine.h"
#include "daemon/job/calls.h"
#include "daemon/job/commit.h"
#include "daemon/job/root_access.h"
#include "daemon/job/save_trigger.h"
#include "daemon/job/statistics.h"
#include "daemon/job/store_probe.h"
#include "daemon/job/streams.h"

static void send_report(struct member *member, const Pb__Report *report) {
    link_send_report(&job_of(member)->link, report);
}

static struct member_round *new_round(struct member *member) {
    struct round *round = calloc(1, sizeof *round);
    if (!round)
        return NULL;
    round->job = job_of(member);
    round->times.called = now_us();
    return &round->core;
}

static void free_round(struct member_round *core) {
    struct round *round = round_of(core);
    if (round->woken)
        TAILQ_REMOVE(&round->job->jobs->woken, round, in_woken);
    free(round);
}

/* ---- Actions ---- */

static void on_folder_granted(struct folder_access *access) {
    round_note_progress(CONTAINER_OF(access, struct round, folder));
}

static void end(struct round *round, const Pb__Order *order) {
    round->times.ended = now_us();
    if (!round_has_failed(round) && round->ops->receive)
        round->ops->receive(round, order);
}

static void release(struct round *round) {
    statistics_count_outcome(round);
    root_access_release(round);
    streams_free(round);
    if (round->ops)
        round->ops->release(round);
    calls_free(round);
    folder_access_close(&round->folder);
    rounds_wake_awaiting(round->job->jobs);
}

static void perform(struct member_round *core, enum member_action action, const Pb__Order *order) {
    struct round *round = round_of(core);
    bool ok = true;
    switch (action) {
    case DO_PREPARE:
        folder_access_queue(&round->folder,
                            core->kind == KIND_SAVE && !member_round_in_memory(core),
                            on_folder_granted);
        break;
    case DO_JOIN:
        round->ops->join(round);
        break;
    case DO_START:
        round->times.planned = now_us();
        round->ops->start(round, order->plan);
        break;
    case DO_REPORT_READY:
        ok = round->ops->report_ready(round);
        break;
    case DO_CONTINUE:
        round->times.staged = now_us();
        if (round->ops->all_ready)
            round->ops->all_ready(round, order->all_ready);
        break;
    case DO_REPORT_FINISHED:
        ok = round->ops->report_finished(round);
        break;
    case DO_END:
        end(round, order);
        break;
    case DO_RELEASE:
        release(round);
        return;
    default:
        break;
    }
    if (!ok)
        round_fail_for_memory(round);
    round_wake(round);
}

static void notify(struct member *member, struct member_round *core, const Pb__Order *order) {
    if (!core) {
        save_trigger_receive(job_of(member), order);
        return;
    }
    struct round *round = round_of(core);
    if (round->ops->receive)
        round->ops->receive(round, order);
    round_note_progress(round);
}

/* ---- Polling ---- */

/* A load needs its folder before it starts. A save needs it only to commit. */
static bool is_prepared(struct round *round) {
    return (round->core.kind != KIND_LOAD || round->folder.held) && store_probe_run(round) &&
           root_access_prepare(round);
}

static void advance(struct round *round) {
    streams_advance(round);
    if (!round_has_failed(round) && round->ops->advance)
        round->ops->advance(round);
    if (round->core.state.phase == MEMBER_COPYING && round->ops->is_ready(round))
        member_round_step(&round->core, ON_READY);
    else if (round->core.state.phase == MEMBER_READY && round->ops->is_finished(round))
        member_round_step(&round->core, ON_FINISHED);
}

/* Stops a failed round's work. Returns whether all of it has stopped. */
static bool stop(struct round *round) {
    round->root_task.cancelled = true;
    bool stopped = !round->working && streams_stop(round);
    if (round->ops && round->ops->stop)
        stopped = round->ops->stop(round, stopped) && stopped;
    return stopped;
}

/* The ranks get the outcome at once, even while storage that hangs keeps the round's work busy. */
static void conclude(struct round *round) {
    bool idle = round_has_failed(round) ? stop(round) : !round->working;
    calls_answer(round);
    save_trigger_round_ended(round);
    folder_access_leave(&round->folder);
    if (idle)
        member_round_step(&round->core, ON_IDLE);
}

static void poll_round(struct round *round) {
    switch (round->core.state.phase) {
    case MEMBER_PREPARING:
        if (is_prepared(round))
            member_round_step(&round->core, ON_PREPARED);
        break;
    case MEMBER_COPYING:
    case MEMBER_READY:
        if (round->streams.at)
            advance(round);
        break;
    case MEMBER_STOPPING:
        if (stop(round))
            member_round_step(&round->core, ON_IDLE);
        break;
    case MEMBER_ENDING:
        conclude(round);
        break;
    default:
        break;
    }
}

void rounds_poll_woken(struct jobs *jobs) {
    for (struct round *round; (round = TAILQ_FIRST(&jobs->woken));) {
        TAILQ_REMOVE(&jobs->woken, round, in_woken);
        round->woken = false;
        poll_round(round);
    }
}

/* ---- Deadlines ---- */

static struct round_wait wait_for(const char *what, uint64_t progress_ms) {
    struct round_wait wait = {.progress_ms = progress_ms};
    snprintf(wait.what.text, sizeof wait.what.text, "%s", what);
    return wait;
}

/* A save that waits for rank 0's node also holds the memory that later saves wait for. That node
 * keeps the deadline for them all. */
static bool follows_other_node(const struct round *round) {
    const struct member_round *other;
    ROUNDS_FOREACH(other, round->job)
        if (other->sequence <= round->core.sequence && !other->state.failed &&
            commit_awaits_other_node(round_of(other)))
            return true;
    return false;
}

static struct round_wait waiting_for(const struct member_round *core) {
    const struct round *round = round_of(core);
    uint64_t job_progress_ms = round->job->progress_ms;
    if (round->awaiting)
        return wait_for(round->awaiting, root_access_progress_ms(round));
    if (round->streams.memory.waiting)
        return wait_for(follows_other_node(round) ? "" : "memory that other saves hold (--memory)",
                        job_progress_ms);
    bool has_work = round->working || (round->streams.at && !streams_done(round));
    if (!round->folder.held && !has_work)
        return wait_for("an earlier save or load of that folder",
                        MAX(job_progress_ms, folder_access_progress_ms(&round->folder)));
    if (!has_work ||
        (core->kind == KIND_LOAD && core->state.phase == MEMBER_READY && !core->state.all_ready))
        return wait_for("", 0);
    struct round_wait wait = {streams_slowest_copy(round), 0};
    return *wait.what.text || commit_awaits_other_node(round) ? wait : wait_for("storage", 0);
}

const struct member_host job_member_host = {now_ms,  send_report, new_round, free_round,
                                            perform, waiting_for, notify};
