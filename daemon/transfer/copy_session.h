/* The daemon's side of a process that copies between shards and staging buffers: a trainer's
 * libdcp, or the CUDA worker. Each copy in progress is a copy session. */
#pragma once

#include "daemon/runtime/channel.h"
#include "daemon/transfer/staging_pool.h"

enum copy_session_state {
    SESSION_UNUSED,
    SESSION_OPEN,
    SESSION_DONE,
    SESSION_FAILED,
};

struct copy_session {
    enum copy_session_state state;
    bool answered; /* the process has reported progress, even if that was 0 */
    uint64_t done, limit, stream_size;
    /* Called after progress, and when the session ends. `err` is NULL unless the session has
     * failed. */
    void (*changed)(struct copy_session *session, const struct error *err);
    void *context;
    /* May be NULL. Sees each progress before `done` moves, and may refuse it. */
    int (*inspect)(struct copy_session *session, const Pb__Progress *progress, struct error *err);

    struct copy_process *process;
    uint64_t request;
    const struct chunk_map *map; /* or NULL */
    uint64_t cancelled_ms;       /* when the CUDA worker was told to stop it, or 0 */
    TAILQ_ENTRY(copy_session) link;
};

struct copy_process {
    struct channel *channel;
    vec_u64 mapped; /* the staging buffers that it has been sent */
    TAILQ_HEAD(, copy_session) sessions;
};

void copy_process_init(struct copy_process *process, struct channel *channel);

/* Sets the transfer's staging buffer, ring size and chunk size from the allocation. */
void transfer_set_staging(Pb__Transfer *transfer, const struct allocation *allocation);

/* Has the process map a staging buffer ahead of its use. `message` says what else to do. */
void copy_process_send_staging(struct copy_process *process, const struct staging_buffer *staging,
                               Pb__StagingBuffer message);

/* Sends the transfer. `allocation` is NULL for one without a staging buffer. */
void copy_process_open(struct copy_process *process, struct copy_session *session, uint64_t request,
                       const struct allocation *allocation, Pb__Transfer *transfer);

/* Handles a Progress or Failure. False if no open copy session has that request. */
bool copy_process_receive(struct copy_process *process, const Pb__ToDaemon *message);

bool copy_process_has_mapped(const struct copy_process *process, uint64_t staging_id);
void copy_process_forget(struct copy_process *process, uint64_t staging_id);

/* Fails the open copy sessions and frees the struct's memory, but does not close its channel. */
void copy_process_lose(struct copy_process *process, const struct error *cause);

void copy_session_allow(struct copy_session *session, uint64_t limit);

/* Stops listening to an open copy session, without calling `changed`. Its process may go on copying
 * for a while. */
void copy_session_abandon(struct copy_session *session);
