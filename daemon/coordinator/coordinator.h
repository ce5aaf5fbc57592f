/* The coordinator of one attempt of a job. It knows no socket, loop or clock: reports go in, and
 * orders and work come out through its host. */
#pragma once

#include "common/base/message.h"
#include "common/export/export.h"
#include "common/repo/commit.h"
#include "daemon/work.h"
#include "proto/job.pb-c.h"

/* A round's folder as the coordinator's own node has it. */
struct destination {
    struct store *store;
    char *file;            /* for a load: NULL, or the one file in the folder */
    struct commit *commit; /* for a save */
    unsigned created_levels;
    struct export *export; /* NULL, or what is to follow the commit */
};

/* None of these may call back into the coordinator. */
struct coordinator_host {
    uint64_t (*now)(void *context);
    void (*send)(void *context, void *peer, const Pb__Order *order);
    void (*submit)(void *context, struct work *work);
    /* The caller owns all that is in `out`. */
    int (*destination)(void *context, uint64_t sequence, struct destination *out,
                       struct error *err);
    /* Gives the coordinator's own node the manifest that completes a snapshot. */
    int (*keep)(void *context, struct checkpoint_id id, struct span manifest, struct error *err);
    /* The host that a member calls from, or "" for the coordinator's own. */
    const char *(*locate)(void *context, void *peer);
};

struct coordinator;

/* `daemon_id` goes into the ids of its checkpoints. NULL if memory runs out. */
struct coordinator *coordinator_new(const struct coordinator_host *host, void *context,
                                    uint64_t daemon_id, uint32_t world_size, uint64_t timeout_ms);

/* `peer` is the host's name for the member. Returns its number, or NO_INDEX without memory. */
uint32_t coordinator_add_member(struct coordinator *coordinator, const char *node, void *peer);

/* Takes the report, and frees it with message_free(). */
void coordinator_report(struct coordinator *coordinator, uint32_t member, Pb__Report *report);

/* The member will not be heard from again, and is sent nothing more. */
void coordinator_lose(struct coordinator *coordinator, uint32_t member, const struct error *cause);

struct member_summary {
    const char *node; /* borrowed */
    uint32_t ranks;
    bool lost;
};

typedef VEC(struct member_summary) vec_members;

/* Appends them. False if memory runs out. */
bool coordinator_list_members(const struct coordinator *coordinator, vec_members *members);

/* Whether every rank is seated. */
bool coordinator_complete(const struct coordinator *coordinator);

void coordinator_tick(struct coordinator *coordinator);

/* Whether a round is open, or work is out. Only an idle coordinator may be freed. */
bool coordinator_busy(const struct coordinator *coordinator);
void coordinator_free(struct coordinator *coordinator);
