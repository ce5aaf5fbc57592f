/* The coordinator of one attempt of a job. It has no socket, file or clock: reports go in, and
 * orders and work come out through its host. round_state.h has the phases of a round. */
#pragma once

#include "common/repo/checkpoint.h"
#include "daemon/core/messages.h"
#include "daemon/core/work.h"

/* A round's folder, as the coordinator's own node has it open. The host defines it. */
struct destination;

struct export_progress {
    uint64_t done, total; /* in bytes; both are 0 until an export has begun */
};

/* None of these may call back into the coordinator. */
struct coordinator_host {
    uint64_t (*now_ms)(void);
    /* Fills `key` with secret random bytes. Returns false if there are none to be had. */
    bool (*make_key)(uint8_t *key, size_t size);
    void (*send)(void *context, void *peer, const Pb__Order *order);
    void (*submit)(void *context, struct work *work);
    /* The host that a member calls from, or "" for the coordinator's own. */
    const char *(*peer_host)(void *peer);
    /* Gives the coordinator's own node the manifest that completes a snapshot. */
    int (*keep_manifest)(void *context, struct checkpoint_id id, struct span manifest,
                         struct error *err);

    int (*open_destination)(void *context, uint64_t sequence, struct destination **out,
                            struct error *err);
    void (*close_destination)(struct destination *destination);
    struct export_progress (*export_progress)(const struct destination *destination);
    void (*cancel_export)(struct destination *destination);

    /* The coordinator calls the rest only from submitted work, so they may block. */

    /* Finds out which checkpoint the folder holds. */
    int (*identify)(struct destination *destination, struct checkpoint_id *id, struct error *err);
    /* Commits the save, and then writes its export if it has one. A commit that fails removes the
     * save's files. */
    int (*commit)(struct destination *destination, struct checkpoint_contents contents,
                  struct error *err);
    /* Removes the files of a save that cannot be committed. */
    void (*cancel_commit)(struct destination *destination);
};

struct coordinator;

/* The ids of the job's checkpoints count up from `first_id`. Returns NULL if memory runs out. */
struct coordinator *coordinator_new(const struct coordinator_host *host, void *context,
                                    struct checkpoint_id first_id, uint32_t world_size,
                                    uint64_t timeout_ms);

/* `peer` is the host's name for the member. Returns the member's number, or NO_INDEX if the job has
 * all its ranks already or memory runs out. */
uint32_t coordinator_add_member(struct coordinator *coordinator, const char *node, void *peer);

/* Takes the report, and frees it with message_free(). */
void coordinator_receive(struct coordinator *coordinator, uint32_t member, Pb__Report *report);

/* The member will not be heard from again, and is sent nothing more. */
void coordinator_lose(struct coordinator *coordinator, uint32_t member, const struct error *cause);

struct member_summary {
    const char *node; /* borrowed */
    uint32_t ranks;
    bool lost;
};

typedef VEC(struct member_summary) vec_members;

/* Appends a summary of each member. Returns false if memory runs out. */
bool coordinator_list_members(const struct coordinator *coordinator, vec_members *members);

bool coordinator_has_all_ranks(const struct coordinator *coordinator);

/* Enforces deadlines. */
void coordinator_tick(struct coordinator *coordinator);

/* Whether a round is open or work is running. Only an idle coordinator may be freed. */
bool coordinator_busy(const struct coordinator *coordinator);
void coordinator_free(struct coordinator *coordinator);
