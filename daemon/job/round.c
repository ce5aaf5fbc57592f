#include "daemon/job/round.h"

#include "common/base/machine.h"

void round_wake(struct round *round) {
    if (!round->woken)
        TAILQ_INSERT_TAIL(&round->job->jobs->woken, round, in_woken);
    round->woken = true;
}

void round_note_progress(struct round *round) {
    round->core.state.progress_ms = now_ms();
    round_wake(round);
}

void rounds_wake_awaiting(struct jobs *jobs) {
    struct job *job;
    struct member_round *each;
    TAILQ_FOREACH(job, &jobs->all, in_jobs)
        ROUNDS_FOREACH(each, job)
            if (round_of(each)->awaiting)
                round_wake(round_of(each));
}

void round_fail(struct round *round, const struct error *cause) {
    member_round_fail(&round->core, -1, cause);
}

void round_fail_for_memory(struct round *round) {
    struct error err;
    (void)error_memory(&err);
    round_fail(round, &err);
}

void round_fail_for_rank(struct round *round, uint32_t rank, const struct error *cause) {
    struct error err = *cause;
    if (round->job->member.job.world_size > 1)
        error_prefix(&err, "rank %u", rank);
    member_round_fail(&round->core, rank, &err);
}

bool round_report_no_files(struct round *round) {
    Pb__WrittenFiles none = PB__WRITTEN_FILES__INIT;
    round_send(round, REPORT(round->core.sequence, FINISHED, finished, &none));
    return true;
}
