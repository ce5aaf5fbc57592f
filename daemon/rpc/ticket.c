#include "daemon/rpc/ticket.h"

#include <stdio.h>

#include "common/base/message.h"
#include "common/net/address.h"
#include "proto/peer.pb-c.h"

#define PREFIX "dcpd:"

/* A ticket is far longer than a port, so a host may be called dcpd. */
bool is_ticket(const char *text) {
    return strncmp(text, PREFIX, strlen(PREFIX)) == 0 && strlen(text) > strlen(PREFIX) + 5;
}

static Dcpd__Ticket *unpack(const char *digits) {
    struct buffer bytes = {0};
    for (; digits[0] && digits[1]; digits += 2) {
        uint8_t byte = (uint8_t)strtoul((char[]){digits[0], digits[1], '\0'}, NULL, 16);
        buffer_add(&bytes, &byte, 1);
    }
    Dcpd__Ticket *message =
        bytes.failed ? NULL : message_unpack(&dcpd__ticket__descriptor, buffer_span(&bytes));
    buffer_free(&bytes);
    return message;
}

static int take_addresses(const Dcpd__Ticket *message, struct ticket *ticket, struct error *err) {
    int r = 0;
    for (size_t i = 0; r == 0 && i < message->n_hosts; i++) {
        struct host_port address;
        r = host_port_parse(show_host_port(message->hosts[i], message->port).text, &address, err);
        if (r == 0 && !vec_push(&ticket->hosts, show_text(span_of(address.host))))
            r = error_memory(err);
    }
    snprintf(ticket->port, sizeof ticket->port, "%.5s", message->port);
    return r;
}

int ticket_read(const char *text, struct ticket *ticket, struct error *err) {
    Dcpd__Ticket *message = is_ticket(text) ? unpack(text + strlen(PREFIX)) : NULL;
    int r = message && message->n_hosts && message->n_hosts <= TICKET_HOSTS_MAX
                ? take_addresses(message, ticket, err)
                : error_set(err, -EINVAL, "the coordinator's ticket is damaged");
    if (r == 0 && message) {
        struct credentials own = {message->certificate, message->certificate, message->key};
        ticket->daemon = message->daemon;
        if (*own.key && !credentials_copy(&ticket->credentials, &own))
            r = error_memory(err);
    }
    message_free(message);
    return r;
}

int ticket_write(const struct ticket *ticket, struct buffer *text, struct error *err) {
    char *hosts[TICKET_HOSTS_MAX];
    Dcpd__Ticket message = DCPD__TICKET__INIT;
    for (; message.n_hosts < ticket->hosts.count; message.n_hosts++)
        hosts[message.n_hosts] = ticket->hosts.at[message.n_hosts].text;
    message.daemon = ticket->daemon;
    message.hosts = hosts;
    message.port = (char *)ticket->port;
    message.certificate = ticket->credentials.certificate;
    message.key = ticket->credentials.key;
    struct buffer packed = {0};
    message_pack(&message, &packed);
    buffer_print(text, PREFIX);
    for (size_t i = 0; i < packed.count; i++)
        buffer_print(text, "%02x", packed.at[i]);
    int r = packed.failed || text->failed ? error_memory(err) : 0;
    buffer_free(&packed);
    return r;
}

void ticket_free(struct ticket *ticket) {
    vec_free(&ticket->hosts);
    credentials_free(&ticket->credentials);
}
