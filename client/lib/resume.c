#include "client/lib/resume.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "client/lib/call.h"
#include "client/lib/root.h"

enum {
    /* How often a step is loaded after I/O errors. The pause grows by a second each time. */
    LOAD_TRIES = 3,
    /* A running job may remove each step before a reader has loaded it, so the reader gives up at
     * last. */
    ROOT_CHANGES_MAX = 100,
};

static int start_finding(dcp_client *client, const struct error *refusal, dcp_request **out) {
    Pb__RootCall call = PB__ROOT_CALL__INIT;
    call.action = PB__ROOT_CALL__ACTION__FIND;
    call.step = client->root.resume.step;
    call.reading = client->root.reading;
    return call_start(
        client, &(struct call_arguments){REQUEST_RESUME, .root = &call, .refusal = refusal}, out);
}

int dcp_resume_begin(dcp_client *client, int64_t step, dcp_request **out) {
    int r = client_check(client, last_error());
    if (r < 0)
        return r;
    requests_wait_for_all(client);
    struct error refusal;
    if ((r = root_follow_path(client)) < 0)
        refusal = *last_error();
    pthread_mutex_lock(&client->mutex);
    resume_clear(&client->root.resume);
    client->root.resume = (struct resume){.active = true, .step = MAX(step, DCP_NEWEST)};
    pthread_mutex_unlock(&client->mutex);
    return start_finding(client, r < 0 ? &refusal : NULL, out);
}

static struct tried_offer offer_at(const struct resume *resume, size_t index) {
    const Pb__Offer *offer = resume->offers->offers[index];
    struct tried_offer tried = {.step = offer->step ? offer->step->step : -1,
                                .in_memory = offer->in_memory};
    if (offer->step)
        checkpoint_id_read(&tried.id, from_binary(offer->step->id));
    return tried;
}

static bool is_same_offer(struct tried_offer a, struct tried_offer b) {
    return a.step == b.step && a.in_memory == b.in_memory && checkpoint_id_equal(a.id, b.id);
}

static bool is_on_offer(const struct resume *resume, struct tried_offer wanted) {
    for (size_t i = 0; i < resume->offers->n_offers; i++)
        if (is_same_offer(offer_at(resume, i), wanted))
            return true;
    return false;
}

static bool is_rejected(const struct resume *resume, struct tried_offer offer) {
    for (size_t i = 0; i < resume->rejected.count; i++)
        if (is_same_offer(resume->rejected.at[i], offer))
            return true;
    return false;
}

static size_t count_damaged(const struct resume *resume) {
    size_t count = 0;
    for (size_t i = 0; i < resume->rejected.count; i++)
        count += resume->rejected.at[i].damaged;
    return count;
}

/* Offers the newest step that has not been rejected. Returns 1, or 0 if there is none. */
static int offer_next(struct resume *resume, const char *root, struct dcp_offer *out,
                      struct error *err) {
    size_t next = 0;
    while (next < resume->offers->n_offers && is_rejected(resume, offer_at(resume, next)))
        next++;
    if (next == resume->offers->n_offers && count_damaged(resume))
        return error_set(err, resume->first_damage.code,
                         "%s has %zu checkpoints or snapshots to resume from, and none loads; "
                         "repair one, or empty the root to start afresh. The newest: %s",
                         root, count_damaged(resume), resume->first_damage.message);
    if (next == resume->offers->n_offers && resume->step >= 0)
        return error_set(err, -ENOENT, "%s has no step %" PRId64 ", in memory or on storage", root,
                         resume->step);
    if (next == resume->offers->n_offers)
        return 0;
    struct tried_offer offer = offer_at(resume, next);
    if (offer.step < 0)
        return error_set(err, -EBADMSG, "dcpd has offered a step without a number");
    resume->tries = is_same_offer(offer, resume->current) ? resume->tries + 1 : 1;
    resume->current = offer;
    resume->has_current = true;
    resume->failure.code = resume->query_code = 0;
    buffer_truncate(&resume->folder, 0);
    buffer_print(&resume->folder, "%s/%s", root, step_name(offer.step).text);
    *out = (struct dcp_offer){offer.step, offer.in_memory, buffer_text(&resume->folder)};
    return resume->folder.failed ? error_memory(err) : 1;
}

static bool may_be_damage(int code) {
    return code == -EBADMSG || code == -ENODATA || code == -ENOENT;
}

static bool is_transient(int code) {
    return code == -EIO || code == -ESTALE || code == -EREMOTEIO;
}

/* Decides what follows from a failed load, given the root's current offers. Returns 1 if another
 * load is to be tried. */
static int classify_failure(struct resume *resume, const struct error *failure, struct error *err) {
    struct tried_offer tried = resume->current, stored = tried;
    stored.in_memory = false;
    if (!is_on_offer(resume, tried))
        return ++resume->changes < ROOT_CHANGES_MAX;
    /* A missing file counts as damage only at the second try, because the same snapshot may just
     * have been flushed again under new names. */
    tried.damaged = may_be_damage(failure->code) && (failure->code != -ENOENT || resume->tries > 1);
    if (tried.damaged && !count_damaged(resume))
        resume->first_damage = *failure;
    if (tried.damaged || (tried.in_memory && is_on_offer(resume, stored)))
        return vec_push(&resume->rejected, tried) ? 1 : error_memory(err);
    return resume->tries < LOAD_TRIES;
}

/* Lists the root again after a failed load. All ranks have had the same failure, so they all come
 * to the same decision. */
static int handle_failed_load(dcp_client *client, const struct error *failure) {
    struct resume *resume = &client->root.resume;
    /* Any other failure, such as a state that does not match or a rank that has gone, would recur
     * with every step. */
    if (!may_be_damage(failure->code) && !is_transient(failure->code))
        return 0;
    if (failure->code == -EIO && resume->tries < LOAD_TRIES)
        sleep(resume->tries);
    pthread_mutex_lock(&client->mutex);
    message_free(resume->offers);
    resume->offers = NULL;
    pthread_mutex_unlock(&client->mutex);
    dcp_request *request = NULL;
    int r = start_finding(client, NULL, &request);
    if ((r = request_wait_and_free(r, request)) < 0)
        return r;
    return resume->offers ? classify_failure(resume, failure, last_error()) : 0;
}

int dcp_resume_next(dcp_client *client, struct dcp_offer *out) {
    int r = client_check(client, last_error());
    if (r < 0)
        return r;
    /* This rank may have refused the load. The refusal's outcome says how the load went on the
     * other ranks. */
    requests_wait_for_all(client);
    struct resume *resume = &client->root.resume;
    if (!resume->offers || !resume->active)
        return error_set(last_error(), -EINVAL, "call dcp_resume_begin() first, and wait for it");
    struct error failure = resume->failure;
    r = resume->has_current ? handle_failed_load(client, &failure) : 1;
    pthread_mutex_lock(&client->mutex);
    if (r > 0)
        r = offer_next(resume, buffer_text(&client->root.folder.path), out, last_error());
    resume->active = r > 0 || !failure.code;
    pthread_mutex_unlock(&client->mutex);
    return r;
}

size_t dcp_resume_damaged(const dcp_client *client) {
    return count_damaged(&client->root.resume);
}

static int start_adopting(dcp_client *client, bool reading, const struct error *refusal,
                          dcp_request **out) {
    const struct resume *resume = &client->root.resume;
    size_t count = resume->rejected.count;
    Pb__Step *steps = new_array(count, sizeof *steps);
    Pb__RootCall call = PB__ROOT_CALL__INIT;
    call.action = PB__ROOT_CALL__ACTION__ADOPT;
    call.step = resume->has_current ? resume->current.step : -1;
    call.roll_back = resume->step >= 0;
    call.reading = reading;
    if (resume->current.in_memory)
        call.snapshot = to_binary(checkpoint_id_span(&resume->current.id));
    call.damaged = new_array(count, sizeof *call.damaged);
    for (size_t i = 0; steps && call.damaged && i < count; i++) {
        const struct tried_offer *offer = &resume->rejected.at[i];
        pb__step__init(&steps[i]);
        steps[i].step = offer->step;
        steps[i].id = to_binary(checkpoint_id_span(&offer->id));
        /* A step without a readable manifest needs no mark, since retention leaves it alone
         * anyway. */
        if (offer->damaged && !offer->in_memory && (offer->id.daemon || offer->id.save))
            call.damaged[call.n_damaged++] = &steps[i];
    }
    static const struct error no_memory = {-ENOMEM, "out of memory"};
    if (!steps || !call.damaged)
        refusal = &no_memory;
    int r = call_start(
        client, &(struct call_arguments){REQUEST_RESUME, .root = &call, .refusal = refusal}, out);
    free(call.damaged);
    free(steps);
    return r;
}

int dcp_resume_end(dcp_client *client, dcp_request **out) {
    int r = client_check(client, last_error());
    if (r < 0)
        return r;
    requests_wait_for_all(client);
    struct resume *resume = &client->root.resume;
    bool loaded = resume->active && resume->offers &&
                  (resume->has_current ? !resume->failure.code
                                       : !resume->offers->n_offers && resume->step < 0);
    struct error refusal;
    error_format(&refusal, -EINVAL, 0, "a resume can end only once the step on offer has loaded");
    resume->active = false;
    resume->adoption_due = loaded && client->root.reading;
    return start_adopting(client, client->root.reading, loaded ? NULL : &refusal, out);
}

int resume_start_writing(dcp_client *client) {
    struct resume *resume = &client->root.resume;
    resume->active = false;
    if (resume->adoption_due) {
        dcp_request *request = NULL;
        int r = start_adopting(client, false, NULL, &request);
        if ((r = request_wait_and_free(r, request)) < 0)
            return r;
    }
    resume->adoption_due = client->root.reading = false;
    return 0;
}

int dcp_resume(dcp_client *client, dcp_state *state, int64_t step, struct dcp_offer *out) {
    dcp_request *request = NULL;
    int r = dcp_resume_begin(client, step, &request);
    struct dcp_offer offer = {.step = -1};
    if ((r = request_wait_and_free(r, request)) == 0)
        r = dcp_resume_next(client, &offer);
    while (r > 0) {
        r = dcp_load(client, state, offer.folder, 0, NULL, &request);
        if (request_wait_and_free(r, request) == 0)
            break;
        struct error failure = *last_error();
        size_t damaged = dcp_resume_damaged(client);
        if ((r = dcp_resume_next(client, &offer)) == 0)
            r = error_copy(last_error(), &failure);
        if (r > 0 && client->rank == 0 && dcp_resume_damaged(client) > damaged)
            fprintf(stderr, "dcpd: WARNING: resuming from %s, since %s\n", offer.folder,
                    failure.message);
    }
    if (r < 0)
        return r;
    r = dcp_resume_end(client, &request);
    if ((r = request_wait_and_free(r, request)) == 0)
        *out = offer;
    return r;
}
