#include "daemon/core/coordinator/round_state.h"

enum {
    /* A member times its own ranks and can name the late ones, so its deadline comes first. */
    GRACE_MS = 1000,
    /* How long ranks wait for a failed save's files to be cleared away. */
    STOP_MS = 10000,
};

bool round_state_init(struct round_state *state, bool is_load, uint32_t member_count,
                      uint64_t timeout_ms, uint64_t now_ms) {
    *state = (struct round_state){.is_load = is_load,
                                  .member_count = member_count,
                                  .timeout_ms = timeout_ms,
                                  .deadline_ms = now_ms + timeout_ms + GRACE_MS,
                                  .marks = new_array(member_count, sizeof *state->marks)};
    return state->marks;
}

void round_state_free(struct round_state *state) {
    free(state->marks);
}

static void mark(struct round_state *state, uint32_t member, enum round_event_kind kind) {
    if (member < state->member_count && !round_state_has(state, member, kind)) {
        state->marks[member] |= (uint8_t)(1u << kind);
        state->counts[kind]++;
    }
}

static bool all(const struct round_state *state, enum round_event_kind kind) {
    return state->counts[kind] == state->member_count;
}

static void enter(struct round_state *state, enum round_phase phase, uint64_t now_ms) {
    state->phase = phase;
    /* While members copy and write, each watches its own progress: slow storage is no failure. */
    if (phase == ROUND_PLANNING || phase == ROUND_COMMITTING)
        state->deadline_ms = now_ms + state->timeout_ms;
    else if (phase == ROUND_STOPPING)
        state->deadline_ms = now_ms + MIN(state->timeout_ms, STOP_MS);
    else
        state->deadline_ms = UINT64_MAX;
}

static bool is_fatal(const struct round_state *state, const struct round_event *event) {
    /* Once every file is on storage, the commit goes ahead whatever happens to the members. */
    bool needs_members = state->phase < ROUND_COMMITTING;
    switch (event->kind) {
    case EVENT_FAILED:
        return needs_members;
    case EVENT_LOST:
        return needs_members && !(round_state_has(state, event->member, EVENT_READY) &&
                                  round_state_has(state, event->member, EVENT_FINISHED));
    case EVENT_COMMIT_FAILED:
        return state->phase == ROUND_COMMITTING;
    case EVENT_TICK:
        return state->phase < ROUND_STOPPING && event->now_ms >= state->deadline_ms;
    default:
        return false;
    }
}

/* Moves on by one phase if it can. */
static unsigned advance(struct round_state *state, const struct round_event *event) {
    enum round_phase next = ROUND_OVER;
    unsigned action = ACTION_SEND_END;
    bool can = false;
    switch (state->phase) {
    case ROUND_GATHERING:
        can = all(state, EVENT_JOINED);
        next = ROUND_PLANNING;
        action = ACTION_PLAN;
        break;
    case ROUND_PLANNING:
        can = event->kind == EVENT_PLANNED;
        next = ROUND_COPYING;
        action = ACTION_SEND_PLAN;
        break;
    case ROUND_COPYING:
        can = all(state, EVENT_READY);
        next = ROUND_FINISHING;
        action = ACTION_SEND_ALL_READY;
        break;
    case ROUND_FINISHING:
        can = all(state, EVENT_FINISHED);
        if (!state->is_load) {
            next = ROUND_COMMITTING;
            action = ACTION_COMMIT;
        }
        break;
    case ROUND_COMMITTING:
        can = event->kind == EVENT_COMMITTED;
        break;
    case ROUND_STOPPING:
        can = all(state, EVENT_STOPPED) || event->now_ms >= state->deadline_ms;
        break;
    case ROUND_OVER:
        break;
    }
    if (!can)
        return 0;
    enter(state, next, event->now_ms);
    return action;
}

unsigned round_state_step(struct round_state *state, const struct round_event *event) {
    unsigned actions = 0;
    if (event->kind == EVENT_PROGRESS && state->phase == ROUND_COMMITTING)
        enter(state, ROUND_COMMITTING, event->now_ms);
    if (is_fatal(state, event)) {
        state->failed = true;
        state->failed_in = state->phase;
        enter(state, ROUND_STOPPING, event->now_ms);
        actions = ACTION_SEND_ABORT;
    }
    if (event->kind <= EVENT_LOST)
        mark(state, event->member, event->kind);
    if (event->kind == EVENT_LOST)
        mark(state, event->member, EVENT_STOPPED);
    for (unsigned action; (action = advance(state, event));) {
        actions |= action;
        /* Planning and committing end with an event of their own, which is yet to come. */
        if (action == ACTION_PLAN || action == ACTION_COMMIT)
            break;
    }
    return actions;
}
