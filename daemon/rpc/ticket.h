/* How to reach a job's coordinator, as text that the ranks pass around. */
#pragma once

#include "daemon/rpc/credentials.h"

enum {
    TICKET_HOSTS_MAX = 16
};

/* A zeroed ticket is empty. */
struct ticket {
    uint64_t daemon;
    vec_hosts hosts; /* at least one */
    char port[8];
    struct credentials credentials; /* of this attempt; empty if the daemons use their own files */
};

/* Whether the text is a ticket and not an address. */
bool is_ticket(const char *text);

/* The ticket needs ticket_free() even on failure. */
int ticket_read(const char *text, struct ticket *ticket, struct error *err);

/* Appends the ticket to `text`. */
int ticket_write(const struct ticket *ticket, struct buffer *text, struct error *err);

void ticket_free(struct ticket *ticket);
