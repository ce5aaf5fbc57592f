/* The coordinator's account of a root: which snapshots every member keeps, which one is replicated
 * next, and when a flush is made. */
#pragma once

#include "daemon/snapshot/survey.h"
#include "proto/job.pb-c.h"

struct coordinator;
struct agenda;
struct member;

struct ledger {
    bool open;
    Pb__RootOptions options;
    Pb__Roster *roster; /* while the members are to be sent it */

    /* What is kept. The first is complete on every member, and the last two on two members each,
     * or soon will be. */
    struct step_id newest, flushing, copying, replicated;
    bool inherited;                   /* and so is what earlier jobs have left */
    uint64_t last_save, last_durable; /* as in their ids */

    uint32_t replicas;
    size_t copies_due;
    bool copy_failed;
    uint64_t retry_ms;

    bool flush_wanted, flush_running, closing, flush_is_last;
    bool warned_of_room, warned_of_copy;
    struct buffer warnings; /* for rank 0, each with a NUL */
};

/* A message that points into itself. */
struct keeping_message {
    Pb__Keeping keeping;
    struct step_id ids[6];
    Pb__Step steps[6], *kept[4];
};

/* All members have joined a round that concerns the root. */
int ledger_plan(struct agenda *agenda, struct error *err);

/* Every member is ready. Fails if one lacks the memory for the replicas that were asked for. */
int ledger_check_room(struct agenda *agenda, struct error *err);

/* A save of the root has succeeded. The message is for its END. */
void ledger_saved(struct agenda *agenda, struct keeping_message *message);

/* A FLUSH, a FLUSHED or a COPIED. */
void ledger_report(struct coordinator *coordinator, struct member *member,
                   const Pb__Report *report);

/* Starts the flush or the replication that has become due. */
void ledger_advance(struct coordinator *coordinator);

void ledger_reset(struct ledger *ledger);
