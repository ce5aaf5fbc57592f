/* The state of a dcp_client, which the caller's threads share with its receiver thread.
 *
 * A save takes this path through libdcp:
 *
 *     the caller's thread                          the receiver thread
 *     save_load.c     dcp_save()
 *     call.c          checks, opens the folder
 *     call_message.c  builds the Call
 *     request.c       numbers and lists it
 *     sender.c        writes the socket      -->   receiver.c  reads a Transfer
 *                                                  transfer.c  copies the shards, on the pool
 *                                                  receiver.c  reads Staged, then the Outcome
 *     request.c       dcp_wait() returns     <--   request.c   request_finish()
 *
 * connect.c creates a client and ends it, and reconnect.c replaces a connection that has ended. */
#pragma once

#include "client/lib/forks.h"
#include "client/lib/gpu/choice.h"
#include "client/lib/root_state.h"
#include "client/lib/state/change_check.h"
#include "client/lib/step_state.h"
#include "common/base/pool.h"

/* The locks are taken in this order: call_mutex, forks_block(), mutex, the sender's mutex. */
struct dcp_client {
    atomic_uint references; /* one for the caller, and one for each request that a caller owns */
    struct fork_state fork_state;
    uint32_t rank, world_size;
    unsigned copy_threads; /* 0 for this rank's share of the node's cores */
    atomic_bool keeps_notices;
    struct pool *pool;
    struct sender sender;
    struct step_state steps;

    /* The receiver thread owns these. It holds `mutex` to change the connection. */
    pthread_t receiver;
    struct daemon_socket connection;
    Pb__Hello *hello; /* to send again after a reconnect */
    struct mappings mappings;

    pthread_mutex_t call_mutex; /* held while a request is being built and sent */

    /* These belong to the current call. A call starts only when the one before it is staged. */
    struct gpu_choice gpu_choice;
    struct change_check change_check;

    pthread_mutex_t mutex; /* guards the remaining fields, and every request */
    pthread_cond_t changed;
    TAILQ_HEAD(, dcp_request) requests; /* those without an outcome */
    uint64_t next_id, next_sequence;
    struct hash sent_layouts[2];   /* the layouts that the daemon has, for saves and for loads */
    struct error disconnect_cause; /* its code is 0 while there is a connection */
    uint64_t disconnected_ms;      /* when the connection ended; 0 once a daemon has sent Welcome */
    bool closing;
    struct open_root root;
    struct error unreported_failure; /* the first failure of a save whose request had been freed */
};

/* Returns a client with one reference and no connection, or NULL if memory runs out. */
dcp_client *client_new(void);
void client_unref(dcp_client *client);

/* Fails in a child after fork(), where the client cannot be used. */
int client_check(const dcp_client *client, struct error *err);
