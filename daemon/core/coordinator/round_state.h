/* One save or load of a job, as its coordinator sees it. An event goes in and actions come out;
 * there is no I/O and no clock here. Events may repeat, and may come in any order.
 *
 *   GATHERING -> PLANNING -> COPYING -> FINISHING -> COMMITTING (saves only) -> OVER
 *        any of them -> STOPPING -> OVER
 */
#pragma once

#include "common/base/util.h"

enum round_phase {
    ROUND_GATHERING,
    ROUND_PLANNING,
    ROUND_COPYING,
    ROUND_FINISHING,
    ROUND_COMMITTING,
    ROUND_STOPPING,
    ROUND_OVER,
};

enum round_event_kind {
    /* From or about one member. */
    EVENT_JOINED,
    EVENT_READY,
    EVENT_FINISHED,
    EVENT_STOPPED,
    EVENT_LOST,
    /* About the round. */
    EVENT_FAILED,
    EVENT_PLANNED,
    EVENT_COMMITTED,
    EVENT_COMMIT_FAILED,
    EVENT_PROGRESS, /* of the export that follows a commit */
    EVENT_TICK,
};

struct round_event {
    enum round_event_kind kind;
    uint32_t member;
    uint64_t now_ms;
};

/* The caller carries out the actions in this order. */
enum round_action {
    ACTION_PLAN = 1 << 0, /* answer with EVENT_PLANNED or EVENT_FAILED */
    ACTION_SEND_PLAN = 1 << 1,
    ACTION_SEND_ALL_READY = 1 << 2,
    ACTION_COMMIT = 1 << 3,     /* answer with EVENT_COMMITTED or EVENT_COMMIT_FAILED */
    ACTION_SEND_ABORT = 1 << 4, /* the event just given is the round's cause of failure */
    ACTION_SEND_END = 1 << 5,
};

struct round_state {
    enum round_phase phase;
    enum round_phase failed_in; /* meaningful if `failed` */
    bool is_load, failed;
    uint32_t member_count;
    uint64_t timeout_ms, deadline_ms;
    uint8_t *marks; /* for each member, a bit for each kind of event */
    uint32_t counts[EVENT_LOST + 1];
};

/* False if memory runs out. */
bool round_state_init(struct round_state *state, bool is_load, uint32_t member_count,
                      uint64_t timeout_ms, uint64_t now_ms);
void round_state_free(struct round_state *state);

/* Returns a set of round_action. */
unsigned round_state_step(struct round_state *state, const struct round_event *event);

static inline bool round_state_has(const struct round_state *state, uint32_t member,
                                   enum round_event_kind kind) {
    return member < state->member_count && (state->marks[member] >> kind & 1);
}
