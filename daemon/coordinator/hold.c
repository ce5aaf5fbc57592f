/* Choosing the step of a save that is asked for: every rank is held where it is for one round trip,
 * and the target is the step after the furthest. */
#include "daemon/coordinator/internal.h"

static void send_target(struct coordinator *coordinator, const struct error *err) {
    struct hold *hold = &coordinator->hold;
    Pb__Order order = PB__ORDER__INIT;
    Pb__Failure failure;
    order.kind = PB__ORDER__KIND__TARGET;
    order.step = hold->furthest + 1;
    order.stop = hold->stop;
    if (err) {
        failure = error_to_message(err);
        order.failure = &failure;
    }
    hold->open = false;
    coordinator_broadcast(coordinator, &order);
}

void hold_fail(struct coordinator *coordinator, const struct error *cause) {
    if (coordinator->hold.open)
        send_target(coordinator, cause);
}

static void ask(struct coordinator *coordinator, bool stop) {
    struct hold *hold = &coordinator->hold;
    if (hold->open) {
        hold->stop |= stop;
        return;
    }
    *hold = (struct hold){.open = true, .stop = stop, .number = hold->number + 1, .furthest = -1};
    struct error err = coordinator->broken;
    if (coordinator->seated < coordinator->world_size)
        error_format(&err, -EAGAIN, 0, "only %u of the job's %u ranks have connected; ask again",
                     coordinator->seated, coordinator->world_size);
    if (err.code) {
        send_target(coordinator, &err);
        return;
    }
    Pb__Order order = PB__ORDER__INIT;
    order.kind = PB__ORDER__KIND__HOLD;
    order.sequence = hold->number;
    coordinator_broadcast(coordinator, &order);
}

void hold_report(struct coordinator *coordinator, const Pb__Report *report) {
    struct hold *hold = &coordinator->hold;
    if (report->kind == PB__REPORT__KIND__ASK) {
        ask(coordinator, report->stop);
        return;
    }
    if (!hold->open || report->sequence != hold->number)
        return;
    struct error err = {0};
    if (report->failure)
        error_from_message(report->failure, &err);
    else if (hold->count && report->generation != hold->generation)
        error_format(&err, -EAGAIN, 0, "the ranks are starting to count anew; ask again");
    hold->generation = report->generation;
    hold->furthest = MAX(hold->furthest, MIN(report->step, INT64_MAX - 1));
    if (err.code || ++hold->count == coordinator->members.count)
        send_target(coordinator, err.code ? &err : NULL);
}
