#include "daemon/coordinator/round.h"

enum {
    /* A member times its own ranks and can name the late ones, so it gets to speak first. */
    GRACE_MS = 1000,
    /* How long ranks wait for a failed save's files to be cleared away. */
    STOP_MS = 10000,
};

bool round_init(struct round *round, bool is_load, uint32_t member_count, uint64_t timeout_ms,
                uint64_t now_ms) {
    *round = (struct round){.is_load = is_load,
                            .member_count = member_count,
                            .timeout_ms = timeout_ms,
                            .deadline_ms = now_ms + timeout_ms + GRACE_MS,
                            .marks = new_array(member_count, sizeof *round->marks)};
    return round->marks;
}

void round_free(struct round *round) {
    free(round->marks);
}

static void mark(struct round *round, uint32_t member, enum round_event_kind kind) {
    if (member < round->member_count && !round_has(round, member, kind)) {
        round->marks[member] |= (uint8_t)(1u << kind);
        round->counts[kind]++;
    }
}

static bool all(const struct round *round, enum round_event_kind kind) {
    return round->counts[kind] == round->member_count;
}

static void enter(struct round *round, enum round_phase phase, uint64_t now_ms) {
    round->phase = phase;
    /* While members copy and write, each watches its own progress: slow storage is no failure. */
    if (phase == ROUND_PLANNING || phase == ROUND_COMMITTING)
        round->deadline_ms = now_ms + round->timeout_ms;
    else if (phase == ROUND_STOPPING)
        round->deadline_ms = now_ms + MIN(round->timeout_ms, STOP_MS);
    else
        round->deadline_ms = UINT64_MAX;
}

static bool is_fatal(const struct round *round, const struct round_event *event) {
    /* Once every file is on storage, the commit goes ahead whatever happens to the members. */
    bool needs_members = round->phase < ROUND_COMMITTING;
    switch (event->kind) {
    case EVENT_FAILED:
        return needs_members;
    case EVENT_LOST:
        return needs_members && !(round_has(round, event->member, EVENT_READY) &&
                                  round_has(round, event->member, EVENT_FINISHED));
    case EVENT_COMMIT_FAILED:
        return round->phase == ROUND_COMMITTING;
    case EVENT_TICK:
        return round->phase < ROUND_STOPPING && event->now_ms >= round->deadline_ms;
    default:
        return false;
    }
}

/* Moves on by one phase if it can. */
static unsigned advance(struct round *round, const struct round_event *event) {
    enum round_phase next = ROUND_OVER;
    unsigned action = ACTION_SEND_END;
    bool can = false;
    switch (round->phase) {
    case ROUND_GATHERING:
        can = all(round, EVENT_JOINED);
        next = ROUND_PLANNING;
        action = ACTION_PLAN;
        break;
    case ROUND_PLANNING:
        can = event->kind == EVENT_PLANNED;
        next = ROUND_COPYING;
        action = ACTION_SEND_PLAN;
        break;
    case ROUND_COPYING:
        can = all(round, EVENT_READY);
        next = ROUND_FINISHING;
        action = ACTION_SEND_ALL_READY;
        break;
    case ROUND_FINISHING:
        can = all(round, EVENT_FINISHED);
        if (!round->is_load) {
            next = ROUND_COMMITTING;
            action = ACTION_COMMIT;
        }
        break;
    case ROUND_COMMITTING:
        can = event->kind == EVENT_COMMITTED;
        break;
    case ROUND_STOPPING:
        can = all(round, EVENT_STOPPED) || event->now_ms >= round->deadline_ms;
        break;
    case ROUND_OVER:
        break;
    }
    if (!can)
        return 0;
    enter(round, next, event->now_ms);
    return action;
}

unsigned round_step(struct round *round, const struct round_event *event) {
    unsigned actions = 0;
    if (event->kind == EVENT_PROGRESS && round->phase == ROUND_COMMITTING)
        enter(round, ROUND_COMMITTING, event->now_ms);
    if (is_fatal(round, event)) {
        round->failed = true;
        round->failed_in = round->phase;
        enter(round, ROUND_STOPPING, event->now_ms);
        actions = ACTION_SEND_ABORT;
    }
    if (event->kind <= EVENT_LOST)
        mark(round, event->member, event->kind);
    if (event->kind == EVENT_LOST)
        mark(round, event->member, EVENT_STOPPED);
    for (unsigned action; (action = advance(round, event));) {
        actions |= action;
        /* The answer to these cannot be the event that led to them. */
        if (action == ACTION_PLAN || action == ACTION_COMMIT)
            break;
    }
    return actions;
}
