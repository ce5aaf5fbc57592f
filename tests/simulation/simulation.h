/* A seeded simulation of a cluster. It runs all of daemon/core as it is: the coordinator, the
 * members and the policies of their snapshot caches, with the real message streams between them. It
 * simulates what the core leaves to its hosts: trainers, copies, storage, the network and time.
 *
 * Machines and storage outlive the attempts of a job, which are cut off at any moment and start
 * again on any of the machines. What each buffer really holds is recorded beside the ids that the
 * core goes by, so the promises are checked against the truth. */
#pragma once

#include "daemon/core/coordinator/coordinator.h"
#include "daemon/core/member/snapshot_list.h"
#include "daemon/rpc/message_stream.h"
#include "tests/unit/support.h"

enum {
    TIMEOUT_MS = 10000,
    SWEEP_MS = 20,
    MAX_CALLS = 64,
    NODE_RANKS_MAX = 2,
};

/* Which step of which attempt some bytes are. */
struct content {
    int attempt;
    int64_t step;
};

/* The core never looks into one. */
struct staging_buffer {
    struct content content;
};

struct machine {
    struct cache_policy cache;
    struct lineage lineage; /* of its next snapshot, while it has the lease */
    struct step_id replicating;
    bool flushing;
    int64_t flush_up_to;
    /* A client that waits for a flush, and the step that the flush must make durable. */
    bool awaited;
    uint64_t awaited_flush;
    int64_t awaited_step;
    Pb__Offers *offers;
};

struct trainer {
    uint32_t rank;
    struct shared_layout *layout;
    uint64_t next_call;
    bool waiting, late, gone;
    struct content content; /* of its tensors */
};

/* A machine's part in the present attempt. */
struct node {
    struct member member;
    struct machine *machine;
    struct trainer trainers[NODE_RANKS_MAX];
    uint32_t trainer_count;

    uint32_t number; /* at the coordinator, or NO_INDEX */
    struct message_stream own_end, coordinator_end;
    bool dead;    /* its daemon has gone, with its memory */
    bool cut_off; /* from the coordinator */
    bool lost;    /* the coordinator has given it up */
};

/* What has really happened in a call, over all nodes. */
struct call_record {
    Pb__RootCall root;
    enum round_kind kind;
    uint32_t ready_nodes, written_nodes;
    bool committed, succeeded, failed;
};

struct stored_checkpoint {
    struct step_id name;
    struct content content;
};

struct world {
    uint64_t now_ms;
    unsigned trouble;    /* one chance in this many goes wrong; 0 for never */
    char violation[256]; /* the first broken promise */

    /* What outlives attempts. */
    struct machine *machines;
    uint32_t machine_count;
    VEC(struct stored_checkpoint) storage; /* by step */
    uint64_t root_id;
    struct machine *lease_holder;
    int attempt;

    /* The present attempt. */
    struct node *nodes;
    uint32_t node_count, world_size;
    struct coordinator *coordinator;
    VEC(struct work *) works;
    VEC(struct packet_in_flight) packets;
    struct call_record calls[MAX_CALLS];
    uint64_t call_count; /* after which the trainers close the root */
    Pb__Offer *resumed;  /* what they have chosen to load, or NULL */
    bool ending;         /* a trainer has gone, and the launcher stops the others */
    bool machine_lost, flush_failed, replication_failed;
    /* The steps that must survive the trainers' death, and the loss of a machine as well. */
    int64_t complete, replicated, inherited_replicated;

    struct {
        unsigned commits, failed_rounds, snapshots, replications, flushes, orphan_flushes, timeouts;
        unsigned resumes_from_storage, resumes_from_memory, resumes_from_replicas;
    } counts;
};

extern struct world world;

/* world.c */

void world_begin(uint32_t machine_count, unsigned trouble);
/* Runs an attempt on so many machines, until it has ended and all that it has left is flushed. */
void world_run_attempt(uint32_t node_count, uint64_t call_count);
void world_end(void);

bool goes_wrong(void);
uint64_t world_now_ms(void);

/* promises.c */

/* Records a broken promise unless the condition holds. */
void promise(bool condition, const char *what);
void check_steps_survive(void);
void check_attempt_ended_well(void);

int64_t newest_durable(void);
/* The newest step that is on storage or whole in the memory of the nodes, `without` one if that is
 * not NULL. */
int64_t newest_recoverable(const struct node *without);
bool same_content(struct content a, struct content b);
/* What the holders have of a snapshot, which must be one content. */
struct content content_of(struct step_id step, const uint32_t *holders, size_t count);

/* network.c */

void network_send_report(struct member *member, const Pb__Report *report);
void network_send_order(void *context, void *node, const Pb__Order *order);
/* Moves some packets, and lets each end notice that the other is out of reach. */
void network_sweep(void);
bool network_is_quiet(void);
void network_clear(void);

/* storage.c */

extern const struct coordinator_host simulated_coordinator_host;
void storage_commit(struct step_id name, struct content content);
void storage_list(vec_steps *steps);
/* Returns false while another machine has the lease. */
bool storage_take_lease(struct machine *machine);

/* machines.c */

extern const struct cache_host simulated_cache_host;
void snapshot_add_content(struct snapshot *snapshot, uint32_t rank, bool replica,
                          struct content content);
/* Lets a replication or a flush end. */
void machine_sweep(struct node *node);

/* members.c */

extern const struct member_host simulated_member_host;
struct node *node_of(const struct member *member);
/* Gives the trainer's next call to its member. */
void node_receive_call(struct node *node, struct trainer *trainer);
void node_lose_trainer(struct node *node, struct trainer *trainer);
/* Moves the work of the node's rounds on. */
void node_sweep(struct node *node);

/* trainers.c */

/* Every attempt starts with these calls, and then makes a snapshot or a save at each step. */
enum {
    CALL_FIND,
    CALL_LOAD,
    CALL_ADOPT,
    CALL_FIRST_STEP,
};

void trainers_start(struct node *node, uint32_t first_rank);
void trainers_sweep(struct node *node);
void trainers_choose_offer(const Pb__Offers *offers);
