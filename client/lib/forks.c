#include "client/lib/forks.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, dcp_client) clients = TAILQ_HEAD_INITIALIZER(clients);

void forks_allow(void) {
    pthread_mutex_unlock(&mutex);
}

static void after_fork_in_child(void) {
    dcp_client *client;
    TAILQ_FOREACH(client, &clients, link) {
        client->forked = true;
        line_drop_descriptors(&client->line);
    }
    TAILQ_INIT(&clients);
    forks_allow();
}

static void watch_forks(void) {
    pthread_atfork(forks_hold, forks_allow, after_fork_in_child);
}

void forks_hold(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&mutex);
}

void forks_add(dcp_client *client) {
    TAILQ_INSERT_TAIL(&clients, client, link);
}

void forks_remove(dcp_client *client) {
    TAILQ_REMOVE(&clients, client, link);
}
