/* Choosing the step of a requested save. Every rank is held where it is for one round trip, and the
 * target is the step after the furthest one. */
#include "daemon/core/coordinator/internal.h"

static void send_target(struct coordinator *coordinator, const struct error *err) {
    struct step_barrier *barrier = &coordinator->barrier;
    Pb__Failure failure;
    Pb__Target target = PB__TARGET__INIT;
    target.step = barrier->furthest + 1;
    target.stop = barrier->stop;
    target.failure = optional_failure(err, &failure);
    barrier->open = false;
    send_order(coordinator, NULL, ORDER(0, TARGET, target, &target));
}

void step_barrier_fail(struct coordinator *coordinator, const struct error *cause) {
    if (coordinator->barrier.open)
        send_target(coordinator, cause);
}

void step_barrier_open(struct coordinator *coordinator, bool stop) {
    struct step_barrier *barrier = &coordinator->barrier;
    if (barrier->open) {
        barrier->stop |= stop;
        return;
    }
    *barrier = (struct step_barrier){
        .open = true, .stop = stop, .number = barrier->number + 1, .furthest = -1};
    struct error err = coordinator->broken;
    if (!coordinator_has_all_ranks(coordinator))
        error_format(&err, -EAGAIN, 0, "only %u of the job's %u ranks have connected; ask again",
                     coordinator->connected_ranks, coordinator->world_size);
    if (err.code) {
        send_target(coordinator, &err);
        return;
    }
    Pb__HoldSteps hold = PB__HOLD_STEPS__INIT;
    hold.barrier = barrier->number;
    send_order(coordinator, NULL, ORDER(0, HOLD_STEPS, hold_steps, &hold));
}

void step_barrier_count(struct coordinator *coordinator, const Pb__StepsHeld *held) {
    struct step_barrier *barrier = &coordinator->barrier;
    if (!barrier->open || held->barrier != barrier->number)
        return;
    struct error err = optional_error(held->failure);
    if (!err.code && barrier->answers && held->generation != barrier->generation)
        error_format(&err, -EAGAIN, 0, "the ranks are starting to count anew; ask again");
    barrier->generation = held->generation;
    barrier->furthest = MAX(barrier->furthest, MIN(held->step, INT64_MAX - 1));
    if (err.code || ++barrier->answers == coordinator->members.count)
        send_target(coordinator, &err);
}
