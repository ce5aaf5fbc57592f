/* Finding the daemon, starting one if need be, and saying hello. */
#pragma once

#include "common/base/text.h"
#include "common/net/frame.h"

struct line {
    int socket;            /* blocks for at most `silence_ms` in a send */
    struct remote *remote; /* over TCP */
    struct shown daemon;   /* how messages name it */
    struct buffer ticket;
    bool coordinates; /* the daemon is the job's coordinator */

    /* Where it leads. */
    bool over_tcp, embedded;
    struct shown tcp_address;
    struct sockaddr_un address;

    uint64_t silence_ms;
    struct frame_reader reader;
};

/* `address` may be NULL. The protocol and the silence in `hello` are filled in here. */
int dial(struct line *line, const char *address, bool may_start, Pb__Hello *hello,
         struct error *err);

/* Connects to the same place again, and starts the daemon if it was an embedded one. Says no hello.
 */
int line_redial(struct line *line, struct error *err);
void line_name_node(struct line *line, const Pb__Welcome *welcome);

/* Waits up to `silence_ms` for the next message, which the caller frees. */
int line_receive(struct line *line, Pb__FromDaemon **message, struct error *err);

/* The error for a line that has ended with this code, or with -ETIMEDOUT fallen silent. */
int line_failure(const struct line *line, int code, struct error *err);

/* For a forked child. */
void line_drop_descriptors(struct line *line);

/* Ends the connection, and keeps what is needed to dial again. */
void line_hang_up(struct line *line);
void line_close(struct line *line);
