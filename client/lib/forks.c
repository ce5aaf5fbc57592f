#include "client/lib/forks.h"

#include <pthread.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, fork_state) states = TAILQ_HEAD_INITIALIZER(states);

void forks_allow(void) {
    pthread_mutex_unlock(&mutex);
}

static void after_fork_in_child(void) {
    struct fork_state *state;
    TAILQ_FOREACH(state, &states, link) {
        state->in_child = true;
        daemon_socket_drop_descriptors(state->connection);
    }
    TAILQ_INIT(&states);
    forks_allow();
}

static void install_fork_handlers(void) {
    pthread_atfork(forks_block, forks_allow, after_fork_in_child);
}

void forks_block(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_fork_handlers);
    pthread_mutex_lock(&mutex);
}

void forks_add(struct fork_state *state, struct daemon_socket *connection) {
    state->connection = connection;
    TAILQ_INSERT_TAIL(&states, state, link);
}

void forks_remove(struct fork_state *state) {
    TAILQ_REMOVE(&states, state, link);
}
