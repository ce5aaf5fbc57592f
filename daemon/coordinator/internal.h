/* Shared by the coordinator's files. */
#pragma once

#include "daemon/coordinator/coordinator.h"
#include "daemon/coordinator/job_plan.h"
#include "daemon/coordinator/ledger.h"
#include "daemon/coordinator/round.h"
#include "daemon/relay/groups.h"

struct member {
    char *node;
    void *peer;
    bool lost;
    uint32_t ranks;
    uint32_t position;                  /* among the members, by lowest rank */
    struct shared_layout *layout;       /* the last that it sent */
    uint64_t plan_sent;                 /* the serial of the last plan that it was sent */
    uint64_t flush_asked, flush_served; /* its tickets for the next flush and this one, or 0 */
};

/* A round, and what has been gathered for it. */
struct agenda {
    struct coordinator *coordinator;
    uint64_t sequence;
    struct round round;
    char *path;
    bool called; /* a member has joined */
    bool missed; /* it failed because a rank did not call */
    struct error error;

    struct checkpoint_id id;
    struct job_plan *plan;
    Pb__Report **ready, **finished; /* by position */
    struct relay_groups relays;     /* by position */
    struct buffer used; /* for a load: a bit for each stored leaf that some rank wants */
    uint64_t exported;  /* when last looked at */

    /* If it concerns the root. */
    Pb__Report **joined; /* by position */
    const Pb__RootCall *call;
    Pb__Offers *offers;
    bool held; /* every member keeps its staging buffers as a snapshot */
    struct buffer manifest;

    struct work work;
    bool working;
    struct destination destination;
    int work_result;
    struct error work_error;
    TAILQ_ENTRY(agenda) link;
};

/* The choice of a step for a save that was asked for. */
struct hold {
    bool open, stop;
    uint64_t number, generation;
    size_t count; /* of the members that have answered */
    int64_t furthest;
};

struct coordinator {
    const struct coordinator_host *host;
    void *context;
    struct checkpoint_id first_id; /* that those of its saves count up from */
    uint64_t timeout_ms;
    uint32_t world_size, seated;
    uint32_t *seats; /* each rank's member, or NO_INDEX */
    VEC(struct member) members;

    uint64_t next_sequence;
    TAILQ_HEAD(, agenda) agendas;
    uint64_t broken_from;
    struct error broken;
    bool rejoin; /* it is broken by the loss of a daemon, and not of a rank */
    uint64_t first_sequence;

    struct job_plan *plan; /* the last one built */
    uint64_t plan_serial;
    struct hold hold;
    struct ledger ledger;
};

/* Feeds the round an event and carries out its actions. `cause` goes with a failure. May free the
 * agenda. */
void agenda_step(struct agenda *agenda, enum round_event_kind kind, uint32_t member,
                 const struct error *cause);

/* These answer through agenda_step(), as their last act or from their work. */
void agenda_plan(struct agenda *agenda);
void agenda_commit(struct agenda *agenda);

void coordinator_send(const struct coordinator *coordinator, const struct member *member,
                      const Pb__Order *order);
void coordinator_broadcast(const struct coordinator *coordinator, const Pb__Order *order);

/* These two send to `member`, or to all if that is NULL. */
void coordinator_order(const struct coordinator *coordinator, const struct member *member,
                       Pb__Order__Kind kind, uint64_t sequence, const struct error *cause,
                       const char *missed_path);
void agenda_announce(const struct agenda *agenda, const struct member *member,
                     Pb__Order__Kind kind);

void agenda_send_plan(const struct agenda *agenda);
void agenda_send_all_ready(struct agenda *agenda);
void agenda_send_success(struct agenda *agenda);
void agenda_pass_invitation(const struct agenda *agenda, const struct member *from,
                            const Pb__Report *report);

/* An ASK or a HELD. */
void hold_report(struct coordinator *coordinator, const Pb__Report *report);
void hold_fail(struct coordinator *coordinator, const struct error *cause);
