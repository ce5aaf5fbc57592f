#include "common/repo/lease.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/machine.h"
#include "common/base/text.h"

/* A generation has the name LEASE_START with its number, and may have that name with each of the
 * endings below. */
#define LEASE_START ".dcpd-lease-"
#define CLOSING ".closing"
#define RELEASED ".released"
#define HOLDER ".holder-"

enum {
    /* It takes several heartbeats to show that a holder is alive, since one may have been its
     * last. */
    HEARTBEATS_OF_LIFE = 3,
    SHORT_SILENCE_MS = 4 * LEASE_HEARTBEAT_MS,
};

struct lease_name {
    char text[128];
};

/* The newest generation, as one listing shows it. */
struct lease_state {
    uint64_t generation; /* 0 if the root has never had one */
    bool closing, released;
    struct lease_holder holder; /* zero until the holder has created its name */
};

/* What a waiter has seen of one generation. Time is the sum of its pauses, which errs on the side
 * of waiting longer. */
struct observation {
    uint64_t generation, heartbeat;
    unsigned heartbeats;
    uint64_t silent_ms, waited_ms;
};

static struct lease_name name_of(uint64_t generation, const char *ending) {
    struct lease_name name;
    snprintf(name.text, sizeof name.text, LEASE_START "%" PRIu64 "%s", generation, ending);
    return name;
}

static struct lease_name holder_name(const struct root_lease *lease) {
    char ending[64];
    snprintf(ending, sizeof ending, HOLDER "%016" PRIx64 "-%u-%016" PRIx64, lease->holder.pid_space,
             lease->holder.pid, lease->holder.daemon);
    return name_of(lease->generation, ending);
}

/* Returns 0 for a name that is not a lease's. Otherwise *ending points to what follows the
 * number. */
static uint64_t generation_of(const char *name, char **ending) {
    if (!span_starts_with(span_of(name), span_of(LEASE_START)))
        return 0;
    uint64_t generation = strtoull(name + strlen(LEASE_START), ending, 10);
    return generation < INT64_MAX ? generation : 0;
}

static struct lease_holder read_holder(char *text) {
    struct lease_holder holder;
    holder.pid_space = strtoull(text, &text, 16);
    holder.pid = (uint32_t)strtoul(text + 1, &text, 10);
    holder.daemon = strtoull(text + 1, NULL, 16);
    return holder;
}

static struct lease_state state_of(const struct blobs *names) {
    struct lease_state state = {0};
    for (size_t i = 0; i < blobs_count(names); i++) {
        char *ending = NULL;
        uint64_t generation = generation_of(listed_name(names, i), &ending);
        if (!generation || generation < state.generation)
            continue;
        if (generation > state.generation)
            state = (struct lease_state){.generation = generation};
        state.closing |= strcmp(ending, CLOSING) == 0;
        state.released |= strcmp(ending, RELEASED) == 0;
        if (text_matches(ending, HOLDER "%-#-%"))
            state.holder = read_holder(ending + strlen(HOLDER));
    }
    return state;
}

static int read_state(struct store *root, struct lease_state *state) {
    struct blobs names = {0};
    int r = store_list(root, &names);
    *state = state_of(&names);
    blobs_free(&names);
    return r;
}

static bool is_held(const struct root_lease *lease, const struct blobs *names) {
    struct lease_state state = state_of(names);
    return state.generation == lease->generation && !state.released &&
           listing_has(names, holder_name(lease).text);
}

static bool is_free(const struct lease_state *state) {
    return !state->generation || state->released ||
           process_is_dead(state->holder.pid_space, state->holder.pid);
}

static int observe(struct store *root, uint64_t generation, struct observation *seen) {
    struct object *object = NULL;
    int r = store_open(root, name_of(generation, "").text, READ_CURRENT, &object);
    uint64_t heartbeat = r == 0 ? object->status.modified_ns : 0;
    object_close(object);
    if (generation != seen->generation) {
        *seen = (struct observation){generation, heartbeat, .waited_ms = seen->waited_ms};
    } else if (heartbeat != seen->heartbeat) {
        seen->heartbeat = heartbeat;
        seen->heartbeats++;
        seen->silent_ms = 0;
    }
    return r == -ENOENT ? 0 : r;
}

static int keep_waiting(struct store *root, const struct lease_request *request,
                        struct observation *seen, struct error *err) {
    if (*request->cancelled || seen->waited_ms >= request->timeout_ms)
        return error_set(err, -ETIMEDOUT,
                         "an earlier job has been writing its last step to %s for %s; check its "
                         "dcpd, or raise DCPD_TIMEOUT",
                         root->path, show_duration(seen->waited_ms).text);
    unsigned ms = (unsigned)MIN(5 + seen->waited_ms / 20, 200);
    root->ops->pause(root, ms);
    seen->waited_ms += ms;
    seen->silent_ms += ms;
    return 0;
}

static void remove_own_names(const struct root_lease *lease) {
    store_remove(lease->root, holder_name(lease).text, NULL);
    store_remove(lease->root, name_of(lease->generation, CLOSING).text, NULL);
    store_remove(lease->root, name_of(lease->generation, "").text, NULL);
}

/* Removes the names of earlier generations. The newest generation always keeps a name, so that the
 * numbers only rise. */
static int remove_earlier(const struct root_lease *lease, const struct blobs *names) {
    int r = 0;
    for (size_t i = 0; r == 0 && i < blobs_count(names); i++) {
        char *ending = NULL;
        uint64_t generation = generation_of(listed_name(names, i), &ending);
        if (generation && generation < lease->generation)
            r = store_remove(lease->root, listed_name(names, i), NULL);
    }
    return r;
}

/* Returns -EEXIST if another process has taken the generation first. */
static int take(const struct root_lease *lease, bool closing) {
    int r = store_create_mark(lease->root, name_of(lease->generation, "").text);
    if (r < 0)
        return r;
    r = store_create_mark(lease->root, holder_name(lease).text);
    if (r == -EEXIST)
        r = 0;
    if (r == 0 && closing)
        r = lease_mark_closing(lease);
    /* After a long pause, another holder may have had this generation and been succeeded before
     * this process created the name. */
    struct blobs names = {0};
    if (r == 0 && (r = store_list(lease->root, &names)) == 0 && !is_held(lease, &names)) {
        remove_own_names(lease);
        r = -EEXIST;
    }
    if (r == 0)
        r = remove_earlier(lease, &names);
    if (r < 0 && r != -EEXIST)
        lease_release(lease);
    blobs_free(&names);
    return r;
}

static uint64_t silence_for(const struct root_lease *lease, const struct lease_request *request,
                            struct lease_holder holder) {
    bool doubted = !holder.daemon || holder.daemon == request->lost_daemon ||
                   holder.daemon == lease->holder.daemon;
    uint64_t usual_ms = MIN(request->silence_ms, request->timeout_ms / 2);
    return doubted ? SHORT_SILENCE_MS : MAX(usual_ms, SHORT_SILENCE_MS);
}

int lease_acquire(struct root_lease *lease, const struct lease_request *request,
                  struct error *err) {
    struct observation seen = {0};
    for (;;) {
        struct lease_state state;
        int r = read_state(lease->root, &state);
        bool available = r == 0 && is_free(&state);
        if (r == 0 && !available && (r = observe(lease->root, state.generation, &seen)) == 0)
            available = seen.silent_ms >= silence_for(lease, request, state.holder);
        if (available) {
            struct root_lease next = {lease->root, lease->holder, state.generation + 1};
            if ((r = take(&next, request->closing)) == 0) {
                *lease = next;
                return 0;
            }
        }
        if (r < 0 && r != -EEXIST)
            return error_system(err, r, "taking the lease of %s", lease->root->path);
        if (!available && !state.closing && seen.heartbeats >= HEARTBEATS_OF_LIFE)
            return error_set(err, -EBUSY,
                             "another job is running on %s; stop it, or give this one another root",
                             lease->root->path);
        if ((r = keep_waiting(lease->root, request, &seen, err)) < 0)
            return r;
    }
}

int lease_await_closing(struct store *root, const struct lease_request *request,
                        struct error *err) {
    struct observation seen = {0};
    for (;;) {
        struct lease_state state;
        int r = read_state(root, &state);
        if (r == 0 && (is_free(&state) || !state.closing))
            return 0;
        if (r < 0 || (r = observe(root, state.generation, &seen)) < 0)
            return error_system(err, r, "reading the lease of %s", root->path);
        if (seen.silent_ms >= SHORT_SILENCE_MS)
            return 0;
        if ((r = keep_waiting(root, request, &seen, err)) < 0)
            return r;
    }
}

int lease_check(const struct root_lease *lease, struct error *err) {
    struct blobs names = {0};
    int r = store_list(lease->root, &names);
    if (r < 0)
        error_format(err, r, 1, "checking the lease of %s", lease->root->path);
    else if (!is_held(lease, &names))
        r = error_set(err, -ENOLCK,
                      "this job has lost its lease on %s: either the root was deleted, or another "
                      "job took it over while this one was silent; run one job on each root",
                      lease->root->path);
    blobs_free(&names);
    return r;
}

int lease_send_heartbeat(const struct root_lease *lease) {
    struct error ignored;
    int r = lease->root->ops->touch(lease->root, name_of(lease->generation, "").text);
    return r == -ENOENT || r == -ESTALE ? lease_check(lease, &ignored) : r;
}

int lease_mark_closing(const struct root_lease *lease) {
    int r = store_create_mark(lease->root, name_of(lease->generation, CLOSING).text);
    return r == -EEXIST ? 0 : r;
}

void lease_release(const struct root_lease *lease) {
    /* Check first, because a lost lease may have the same generation as the lease of a root that
     * was created anew. */
    struct error ignored;
    if (lease_check(lease, &ignored) == -ENOLCK)
        return;
    int r = store_create_mark(lease->root, name_of(lease->generation, RELEASED).text);
    if (r == 0 || r == -EEXIST)
        remove_own_names(lease);
}
