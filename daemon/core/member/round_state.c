#include "daemon/core/member/round_state.h"

/* The event takes a round that is in a phase from `first` to `last` to the phase `next`. */
struct transition {
    enum member_phase first, last, next;
    enum member_action action;
};

static const struct transition transitions[MEMBER_EVENTS] = {
    [ON_ALL_CALLED] = {MEMBER_GATHERING, MEMBER_GATHERING, MEMBER_PREPARING, DO_PREPARE},
    [ON_PREPARED] = {MEMBER_PREPARING, MEMBER_PREPARING, MEMBER_JOINED, DO_JOIN},
    [ON_PLAN] = {MEMBER_JOINED, MEMBER_JOINED, MEMBER_COPYING, DO_START},
    [ON_READY] = {MEMBER_COPYING, MEMBER_COPYING, MEMBER_READY, DO_REPORT_READY},
    [ON_FINISHED] = {MEMBER_READY, MEMBER_READY, MEMBER_FINISHED, DO_REPORT_FINISHED},
    /* A failure on this node after it had finished does not stop the commit. */
    [ON_SUCCESS] = {MEMBER_FINISHED, MEMBER_FAILED, MEMBER_ENDING, DO_END},

    [ON_RANKS_LATE] = {MEMBER_GATHERING, MEMBER_GATHERING, MEMBER_FAILED, DO_REPORT_LATE},
    [ON_FAILURE] = {MEMBER_GATHERING, MEMBER_FINISHED, MEMBER_FAILED, DO_REPORT_FAILURE},
    [ON_ABORT] = {MEMBER_GATHERING, MEMBER_FAILED, MEMBER_STOPPING, DO_STOP},
    [ON_IDLE] = {MEMBER_STOPPING, MEMBER_STOPPING, MEMBER_STOPPED, DO_REPORT_STOPPED},
    [ON_FAILED_END] = {MEMBER_GATHERING, MEMBER_STOPPED, MEMBER_ENDING, DO_END},
};

static struct transition transition_for(const struct member_state *state, enum member_event event) {
    if (event == ON_IDLE && state->phase == MEMBER_ENDING)
        return (struct transition){MEMBER_ENDING, MEMBER_ENDING, MEMBER_OVER, DO_RELEASE};
    if (event == ON_ALL_READY && !state->all_ready)
        return (struct transition){MEMBER_READY, MEMBER_FINISHED, state->phase, DO_CONTINUE};
    if (event == ON_SUCCESS && state->reached != MEMBER_FINISHED)
        return (struct transition){.action = DO_NOTHING};
    return transitions[event];
}

enum member_action member_state_step(struct member_state *state, enum member_event event,
                                     uint64_t now_ms) {
    struct transition transition = transition_for(state, event);
    if (transition.action == DO_NOTHING || state->phase < transition.first ||
        state->phase > transition.last)
        return DO_NOTHING;
    state->phase = transition.next;
    state->progress_ms = now_ms;
    state->all_ready |= event == ON_ALL_READY;
    if (state->phase <= MEMBER_FINISHED)
        state->reached = state->phase;
    else if (state->phase != MEMBER_OVER)
        state->failed = event != ON_SUCCESS;
    return transition.action;
}
