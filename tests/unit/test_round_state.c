/* The state machines of a round, the coordinator's and the member's, under events in any order. */
#include "daemon/core/coordinator/round_state.h"
#include "daemon/core/member/round_state.h"
#include "tests/unit/support.h"

START_TEST(a_coordinator_takes_events_in_any_order_and_any_number) {
    seed(_i);
    for (int trial = 0; trial < 2000; trial++) {
        struct round_state state;
        uint32_t members = 1 + (uint32_t)draw(3), finished = 0;
        ck_assert(round_state_init(&state, draw(2), members, 1000, 0));
        unsigned taken = 0;
        for (uint64_t now = 0; state.phase != ROUND_OVER; now++) {
            struct round_event event = {(enum round_event_kind)draw(EVENT_TICK + 1),
                                        (uint32_t)draw(members), now};
            bool fault = event.kind == EVENT_LOST || event.kind == EVENT_FAILED ||
                         event.kind == EVENT_COMMIT_FAILED;
            if (fault && draw(50))
                continue;
            finished |= (uint32_t)(event.kind == EVENT_FINISHED) << event.member;
            unsigned actions = round_state_step(&state, &event);
            bool succeeds =
                (actions & ACTION_COMMIT) || ((actions & ACTION_SEND_END) && !state.failed);
            if ((actions & taken) || now > 100000 ||
                (succeeds && (state.failed || finished != (1u << members) - 1)))
                ck_abort_msg("trial %d: actions %#x after %#x", trial, actions, taken);
            taken |= actions;
        }
        ck_assert_int_eq(state.failed, !!(taken & ACTION_SEND_ABORT));
        round_state_free(&state);
    }
}
END_TEST

START_TEST(a_member_takes_events_in_any_order_and_any_number) {
    seed(_i);
    unsigned successes = 0;
    for (int trial = 0; trial < 5000; trial++) {
        struct member_state state = {0};
        unsigned taken = 0;
        for (uint64_t now = 0; state.phase != MEMBER_OVER; now++) {
            enum member_event event = (enum member_event)draw(MEMBER_EVENTS);
            bool fault = event == ON_FAILURE || event == ON_RANKS_LATE || event == ON_ABORT ||
                         event == ON_FAILED_END;
            if (fault && draw(30))
                continue;
            bool had_failed = state.failed;
            enum member_action action = member_state_step(&state, event, now);
            if (action == DO_NOTHING)
                continue;
            bool goes_on = action <= DO_CONTINUE;
            if (taken >> action & 1 || (goes_on && had_failed))
                ck_abort_msg("trial %d: action %d after %#x", trial, action, taken);
            taken |= 1u << action;
        }
        unsigned whole_way = 1u << DO_PREPARE | 1u << DO_JOIN | 1u << DO_START |
                             1u << DO_REPORT_READY | 1u << DO_REPORT_FINISHED;
        if (!state.failed && ((taken & whole_way) != whole_way || taken >> DO_STOP & 1))
            ck_abort_msg("trial %d has succeeded after %#x", trial, taken);
        successes += !state.failed;
    }
    ck_assert(successes > 500 && successes < 4500);
}
END_TEST

SUITE("round state", {&a_coordinator_takes_events_in_any_order_and_any_number, 1},
      {&a_member_takes_events_in_any_order_and_any_number, 1})
