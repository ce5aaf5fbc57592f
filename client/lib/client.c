#include "client/lib/client.h"

#include "common/base/machine.h"

dcp_client *client_new(void) {
    dcp_client *client = calloc(1, sizeof *client);
    if (!client)
        return NULL;
    atomic_init(&client->references, 1);
    sender_init(&client->sender, &client->connection);
    pthread_mutex_init(&client->call_mutex, NULL);
    pthread_mutex_init(&client->mutex, NULL);
    condition_init(&client->changed);
    TAILQ_INIT(&client->requests);
    return client;
}

void client_unref(dcp_client *client) {
    if (atomic_fetch_sub(&client->references, 1) > 1)
        return;
    pthread_cond_destroy(&client->changed);
    message_free(client->hello);
    free(client);
}

int client_check(const dcp_client *client, struct error *err) {
    if (!client->fork_state.in_child)
        return 0;
    return error_set(err, -ECHILD, "a forked child cannot use its parent's connection to dcpd");
}

const char *dcp_ticket(const dcp_client *client) {
    return buffer_text(&client->connection.ticket);
}

void dcp_keep_notices(dcp_client *client) {
    client->keeps_notices = true;
}
