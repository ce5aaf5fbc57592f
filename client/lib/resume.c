/* The functions of dcp.h that resume from a root. */
#include <inttypes.h>
#include <stdio.h>

#include "client/lib/call.h"

void resume_forget(struct resume *resume) {
    message_free(resume->offers);
    buffer_free(&resume->folder);
    *resume = (struct resume){0};
}

void resume_note(struct resume *resume, dcp_request *request, const Pb__Outcome *outcome) {
    if (!resume->active)
        return;
    if (outcome && outcome->offers && !resume->offers &&
        !(resume->offers = message_copy(outcome->offers)))
        (void)error_memory(&request->error);
    if (request_is_call(request))
        resume->failure = request->error;
    else
        resume->query_code = request->error.code;
}

/* The one that was given last. */
static const Pb__Offer *current(const struct resume *resume) {
    return resume->offers && resume->given ? resume->offers->offers[resume->given - 1] : NULL;
}

struct span resume_snapshot(const struct resume *resume, const char *folder) {
    const Pb__Offer *offer = current(resume);
    return offer && offer->in_memory && folder && strcmp(folder, buffer_text(&resume->folder)) == 0
               ? from_binary(offer->step->id)
               : (struct span){0};
}

int dcp_resume_begin(dcp_client *client, int64_t step, dcp_request **out) {
    int r = client_check(client, last_error());
    if (r < 0)
        return r;
    calls_await(client);
    struct error refusal;
    if ((r = root_follow_path(client)) < 0)
        refusal = *last_error();
    Pb__RootCall call = PB__ROOT_CALL__INIT;
    call.act = PB__ROOT_CALL__ACT__FIND;
    call.step = MAX(step, DCP_NEWEST);
    pthread_mutex_lock(&client->mutex);
    resume_forget(&client->root.resume);
    client->root.resume = (struct resume){.active = true, .step = call.step};
    pthread_mutex_unlock(&client->mutex);
    return call_start(
        client, &(struct order){REQUEST_RESUME, .root = &call, .refusal = r < 0 ? &refusal : NULL},
        out);
}

/* A state that does not match, or a rank that has gone, would fail with any step. */
static bool is_damage(int code) {
    return code == -EBADMSG || code == -ENOENT || code == -ENODATA || code == -EIO ||
           code == -EREMOTEIO;
}

static int give_next(struct resume *resume, const char *root, struct dcp_offer *out,
                     struct error *err) {
    if (!resume->offers)
        return error_set(err, -EINVAL, "call dcp_resume_begin() first, and wait for it");
    if (resume->given && !is_damage(resume->failure.code))
        return 0;
    if (resume->given == 1)
        resume->first_damage = resume->failure;
    if (resume->given && resume->given == resume->offers->n_offers)
        return error_set(err, resume->first_damage.code,
                         "%s has %zu checkpoints or snapshots to resume from, and none loads; "
                         "repair one, or empty the root to start afresh. The newest: %s",
                         root, resume->given, resume->first_damage.message);
    if (!resume->offers->n_offers)
        return resume->step < 0
                   ? 0
                   : error_set(err, -ENOENT, "%s has no step %" PRId64 ", in memory or on storage",
                               root, resume->step);
    const Pb__Offer *offer = resume->offers->offers[resume->given++];
    if (!offer->step)
        return error_set(err, -EBADMSG, "dcpd has offered a step without a number");
    resume->failure.code = resume->query_code = 0;
    buffer_truncate(&resume->folder, 0);
    buffer_print(&resume->folder, "%s/%s%s", root, step_name(offer->step->step).text,
                 offer->in_memory ? " in memory" : "");
    *out = (struct dcp_offer){offer->step->step, offer->in_memory, buffer_text(&resume->folder)};
    return resume->folder.failed ? error_memory(err) : 1;
}

int dcp_resume_next(dcp_client *client, struct dcp_offer *out) {
    int r = client_check(client, last_error());
    if (r < 0)
        return r;
    /* A refusal's outcome says how the load has gone on the other ranks. */
    calls_await(client);
    pthread_mutex_lock(&client->mutex);
    r = give_next(&client->root.resume, buffer_text(&client->root.folder.path), out, last_error());
    pthread_mutex_unlock(&client->mutex);
    return r;
}

int dcp_resume_end(dcp_client *client, dcp_request **out) {
    int r = client_check(client, last_error());
    if (r < 0)
        return r;
    calls_await(client);
    struct resume *resume = &client->root.resume;
    const Pb__Offer *offer = current(resume);
    Pb__RootCall call = PB__ROOT_CALL__INIT;
    call.act = PB__ROOT_CALL__ACT__ADOPT;
    call.step = offer ? offer->step->step : -1;
    call.roll_back = resume->step >= 0;
    if (offer && offer->in_memory)
        call.snapshot = offer->step->id;
    bool loaded = resume->active && resume->offers &&
                  (offer ? !resume->failure.code : !resume->offers->n_offers && !call.roll_back);
    struct error refusal;
    error_format(&refusal, -EINVAL, 0, "a resume can end only once the step on offer has loaded");
    resume->active = false;
    return call_start(
        client, &(struct order){REQUEST_RESUME, .root = &call, .refusal = loaded ? NULL : &refusal},
        out);
}

int dcp_resume(dcp_client *client, dcp_state *state, int64_t step, struct dcp_offer *out) {
    dcp_request *request = NULL;
    int r = dcp_resume_begin(client, step, &request);
    struct dcp_offer offer = {.step = -1};
    if ((r = call_finish(r, request)) == 0)
        r = dcp_resume_next(client, &offer);
    while (r > 0) {
        r = dcp_load(client, state, offer.folder, 0, NULL, &request);
        if (call_finish(r, request) == 0)
            break;
        struct error failure = *last_error();
        if ((r = dcp_resume_next(client, &offer)) == 0)
            r = error_copy(last_error(), &failure);
        if (r > 0 && client->rank == 0)
            fprintf(stderr, "dcpd: WARNING: resuming from %s, since %s\n", offer.folder,
                    failure.message);
    }
    if (r < 0)
        return r;
    r = dcp_resume_end(client, &request);
    if ((r = call_finish(r, request)) == 0)
        *out = offer;
    return r;
}
