/* Carries a member's reports to its job's coordinator, and the orders back. If the coordinator is
 * in this daemon, the link also owns it. Messages within one daemon are packed as between two, so
 * that one node runs the same code as many. */
#pragma once

#include "common/base/intern.h"
#include "daemon/core/coordinator/coordinator.h"
#include "daemon/core/member/member.h"

struct job_link;
struct peers;

struct link_calls {
    void (*receive)(struct job_link *link, const Pb__Order *order);
    /* Must lead to member_lose_coordinator(). */
    void (*lose_coordinator)(struct job_link *link, bool rejoin, const struct error *cause);
    /* Its context is the link. */
    const struct coordinator_host *coordinator_host;
};

struct job_link {
    struct peers *peers;
    struct member *member;
    const struct link_calls *calls;
    struct shown host;           /* the coordinator's, as this node knows it */
    struct shown interface_host; /* this node's address on --peer-interface, or empty */
    bool plain;                  /* the job goes without TLS */

    /* If the coordinator is in this daemon. */
    struct coordinator *coordinator;
    uint64_t id;               /* new for each job, even if a launcher reuses an attempt */
    struct job_server *server; /* NULL if the daemon's own server serves the job */
    VEC(struct downlink *) downlinks;
    struct intern downlink_tokens;

    /* The way to the coordinator is an uplink, or else local messages. */
    struct uplink *uplink;
    uint32_t member_number;
    unsigned local_messages; /* on their way */
    bool local_message_lost;
    struct work lost_message; /* queued while local_message_lost */

    TAILQ_ENTRY(job_link) in_peers;
};

/* The link needs link_close() from here on. */
void link_init(struct job_link *link, struct peers *peers, struct member *member,
               const struct link_calls *calls);

/* Connects to the coordinator, given the hello of the job's first rank on this node. */
int link_open(struct job_link *link, const Pb__Hello *hello, struct error *err);

/* Makes this daemon the coordinator, given rank 0's hello. Appends to `ticket` if the hello asks
 * for one. */
int link_coordinate(struct job_link *link, const Pb__Hello *hello, struct buffer *ticket,
                    struct error *err);

/* Both functions borrow the message, and never call back. `peer` is what coordinator_add_member()
 * was given. */
void link_send_report(struct job_link *link, const Pb__Report *report);
void link_send_order(struct job_link *link, void *peer, const Pb__Order *order);

/* The coordinator's `peer_host`. */
const char *link_peer_host(void *peer);

/* Leaves the job, here and at its coordinator, as if this daemon had been lost. */
void link_give_up(struct job_link *link, const struct error *cause);

/* The coordinator's silence counts only while it is `needed`. */
void link_tick(struct job_link *link, bool needed);

/* Whether a message is on its way or the coordinator has work. Only an idle link may be closed. */
bool link_busy(const struct job_link *link);
void link_close(struct job_link *link);
