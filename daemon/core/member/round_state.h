/* One round of a job, as a member sees it. An event and the time go in, and at most one action
 * comes out. There is no I/O and no clock here. An event that does not fit the phase is ignored.
 *
 *   GATHERING -> PREPARING -> JOINED -> COPYING -> READY -> FINISHED -> ENDING -> OVER
 *          any of those six -> FAILED -> STOPPING -> STOPPED -> ENDING
 *
 * A round that fails skips a phase if the coordinator is ahead of it. */
#pragma once

#include "common/base/util.h"

enum member_phase {
    MEMBER_GATHERING, /* some of this node's ranks have yet to call */
    MEMBER_PREPARING, /* it waits for the folder, or for work on the root */
    MEMBER_JOINED,    /* it waits for the plan */
    MEMBER_COPYING,   /* a save is being staged; a load is being planned and opens its files */
    MEMBER_READY,     /* a save is being written; a load is copied once all members are ready */
    MEMBER_FINISHED,  /* it waits for the outcome */

    MEMBER_FAILED,   /* on this node; it waits for the coordinator's abort */
    MEMBER_STOPPING, /* copies and writes are being stopped, and files removed */
    MEMBER_STOPPED,  /* it waits for the other members to stop */

    MEMBER_ENDING, /* the outcome is known: the ranks are answered, and the last work ends */
    MEMBER_OVER,   /* a failed round is still kept, for the ranks that have yet to call */
};

enum member_event {
    /* From this node. */
    ON_ALL_CALLED,
    ON_PREPARED,
    ON_READY,
    ON_FINISHED,
    ON_IDLE, /* nothing is running for the round any more */
    ON_FAILURE,
    ON_RANKS_LATE,

    /* From the coordinator. */
    ON_PLAN,
    ON_ALL_READY,
    ON_ABORT,
    ON_SUCCESS,
    ON_FAILED_END, /* or no word from the coordinator can come any more */

    MEMBER_EVENTS
};

enum member_action {
    DO_NOTHING,
    DO_PREPARE, /* leads to ON_PREPARED */
    DO_JOIN,
    DO_START, /* leads to ON_READY, and then to ON_FINISHED */
    DO_REPORT_READY,
    DO_REPORT_FINISHED,
    DO_CONTINUE, /* all members are ready: a save is staged, and a load may change the tensors */
    DO_REPORT_FAILURE,
    DO_REPORT_LATE,
    DO_STOP, /* leads to ON_IDLE */
    DO_REPORT_STOPPED,
    DO_END, /* answers the ranks, stops a failed round's work, and leads to ON_IDLE */
    DO_RELEASE,
};

/* A zeroed state is gathering. */
struct member_state {
    enum member_phase phase;
    enum member_phase reached; /* the furthest phase up to MEMBER_FINISHED that it has been in */
    bool all_ready;            /* which a save may learn before or after it has finished */
    bool failed;
    uint64_t progress_ms; /* when it last moved on; its deadline counts from here */
};

enum member_action member_state_step(struct member_state *state, enum member_event event,
                                     uint64_t now_ms);
