/* The simulation keeps every promise, and notices when a fault is put into the member. */
#include "tests/simulation/simulation.h"

enum {
    MACHINES = 6,
    LARGE_JOB = 200,
};

/* The linker puts the __wrap_ functions below in the place of the member's own. */
enum fault {
    NO_FAULT,
    FINISHES_BEFORE_WRITING,
    GOES_ON_BEFORE_ALL_ARE_READY,
    SUCCEEDS_AFTER_AN_ABORT,
    NEVER_TELLS_OF_A_FAILURE,
    KEEPS_ONLY_THE_NEWEST_SNAPSHOT,
    FAULTS,
};

static enum fault fault;

__typeof__(member_state_step) __real_member_state_step;
__typeof__(snapshots_keep_only) __real_snapshots_keep_only;
__typeof__(member_round_step) __real_member_round_step;

enum member_action __wrap_member_state_step(struct member_state *state, enum member_event event,
                                            uint64_t now_ms) {
    if (fault == SUCCEEDS_AFTER_AN_ABORT && event == ON_ABORT && state->phase == MEMBER_FINISHED) {
        state->phase = MEMBER_ENDING;
        return DO_END;
    }
    enum member_action action = __real_member_state_step(state, event, now_ms);
    return fault == NEVER_TELLS_OF_A_FAILURE && action == DO_REPORT_FAILURE ? DO_NOTHING : action;
}

void __wrap_member_round_step(struct member_round *round, enum member_event event) {
    __real_member_round_step(round, event);
    if (fault == FINISHES_BEFORE_WRITING && event == ON_READY && round->kind == KIND_SAVE)
        __real_member_round_step(round, ON_FINISHED);
    if (fault == GOES_ON_BEFORE_ALL_ARE_READY && event == ON_READY)
        __real_member_round_step(round, ON_ALL_READY);
}

void __wrap_snapshots_keep_only(struct cache_policy *cache, const Pb__Keep *keep) {
    Pb__Keep changed = *keep;
    if (fault == KEEPS_ONLY_THE_NEWEST_SNAPSHOT)
        changed.n_kept = 1;
    __real_snapshots_keep_only(cache, &changed);
}

static void run_attempts(int count) {
    for (uint32_t nodes = 3; count-- && !*world.violation;) {
        nodes = draw(4) ? nodes : 1 + (uint32_t)draw(MACHINES);
        world.trouble = 5 + (unsigned)draw(60);
        world_run_attempt(nodes, CALL_FIRST_STEP + draw(16));
    }
}

START_TEST(a_bad_network_alone_fails_nothing) {
    seed(_i);
    fault = NO_FAULT;
    uint32_t nodes = _i ? 1 + (uint32_t)draw(8) : LARGE_JOB;
    world_begin(nodes, 0);
    for (int attempt = 0; attempt < 2; attempt++)
        world_run_attempt(nodes, CALL_FIRST_STEP + 6);
    ck_assert_str_eq(world.violation, "");
    ck_assert_uint_eq(world.counts.failed_rounds, 0);
    ck_assert_int_eq(newest_durable(), 11);
    world_end();
}
END_TEST

START_TEST(faults_anywhere_break_no_promise) {
    seed(_i);
    fault = NO_FAULT;
    world_begin(MACHINES, 0);
    run_attempts(150);
    ck_assert_str_eq(world.violation, "");
    /* The run has really been through every kind of event. */
    ck_assert(world.counts.commits && world.counts.failed_rounds && world.counts.timeouts);
    ck_assert(world.counts.snapshots && world.counts.replications);
    ck_assert(world.counts.flushes && world.counts.orphan_flushes);
    ck_assert(world.counts.resumes_from_storage && world.counts.resumes_from_memory &&
              world.counts.resumes_from_replicas);
    world_end();
}
END_TEST

START_TEST(a_fault_in_the_member_is_caught) {
    static const char *const expected[FAULTS] = {
        [FINISHES_BEFORE_WRITING] = "a commit lacks the files of a node",
        [GOES_ON_BEFORE_ALL_ARE_READY] = "a round goes on before every node is ready",
        [SUCCEEDS_AFTER_AN_ABORT] = "a round succeeds that the coordinator has not ended",
        [NEVER_TELLS_OF_A_FAILURE] = "the job hangs",
        [KEEPS_ONLY_THE_NEWEST_SNAPSHOT] = "the loss of one node would cost the replicated step"};
    seed(0);
    fault = (enum fault)(_i + 1);
    world_begin(MACHINES, 0);
    run_attempts(150);
    ck_assert_str_eq(world.violation, expected[fault]);
    world_end();
}
END_TEST

SUITE("simulation", {&a_bad_network_alone_fails_nothing, 8}, {&faults_anywhere_break_no_promise, 5},
      {&a_fault_in_the_member_is_caught, FAULTS - 1})
