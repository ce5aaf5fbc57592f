#include "daemon/member/post.h"

#include "common/base/machine.h"
#include "daemon/coordinator/coordinator.h"
#include "daemon/member/rooted.h"
#include "daemon/peer/downlink.h"
#include "daemon/peer/peers.h"
#include "daemon/peer/uplink.h"

struct letter {
    struct work work;
    struct job *job;
    void *message;
};

static void *open_letter(struct work *work, struct job **job) {
    struct letter *letter = CONTAINER_OF(work, struct letter, work);
    void *message = letter->message;
    *job = letter->job;
    (*job)->mail--;
    free(letter);
    return message;
}

static void deliver_report(struct work *work) {
    struct job *job;
    Pb__Report *report = open_letter(work, &job);
    coordinator_report(job->coordinator, job->member, report);
}

static void deliver_order(struct work *work) {
    struct job *job;
    Pb__Order *order = open_letter(work, &job);
    job_obey(job, order);
    message_free(order);
}

static void mail(struct job *job, const ProtobufCMessage *message, void (*deliver)(struct work *)) {
    void *copy = message_copy(message);
    struct letter *letter = copy ? malloc(sizeof *letter) : NULL;
    if (!letter) {
        message_free(copy);
        job->mail_lost = true;
        return;
    }
    *letter = (struct letter){.work.done = deliver, .job = job, .message = copy};
    job->mail++;
    work_submit(job->daemon->workers, &letter->work);
}

void post_report(struct job *job, const Pb__Report *report) {
    if (job->uplink)
        uplink_send(job->uplink, report);
    else
        mail(job, &report->base, deliver_report);
}

static uint64_t host_now(void *job) {
    (void)job;
    return now_ms();
}

static void host_send(void *job, void *peer, const Pb__Order *order) {
    if (peer)
        downlink_send(peer, order);
    else
        mail(job, &order->base, deliver_order);
}

static void host_submit(void *context, struct work *work) {
    const struct job *job = context;
    work_submit(job->daemon->workers, work);
}

static int host_destination(void *context, uint64_t sequence, struct destination *out,
                            struct error *err) {
    const struct job *job = context;
    struct part *part;
    TAILQ_FOREACH(part, &job->parts, link)
        if (part->sequence == sequence && part->turn.held)
            break;
    if (!part)
        return error_set(err, -ECANCELED, "the coordinator's own node has left the round");
    char *file = part->turn.file ? strdup(part->turn.file) : NULL;
    if (part->turn.file && !file)
        return error_memory(err);
    *out = (struct destination){.store = store_ref(part->turn.store),
                                .file = file,
                                .commit = part->publication.commit,
                                .created_levels = part->created_levels,
                                .export = part->export};
    part->publication.commit = NULL;
    part->export = NULL;
    return 0;
}

static int host_keep(void *job, struct checkpoint_id id, struct span manifest, struct error *err) {
    return rooted_add_manifest(job, id, manifest, err);
}

static const char *host_locate(void *job, void *peer) {
    (void)job;
    return peer ? downlink_host(peer) : "";
}

static int coordinate(struct job *job, struct error *err) {
    static const struct coordinator_host host = {host_now,         host_send, host_submit,
                                                 host_destination, host_keep, host_locate};
    if (!job->coordinator)
        job->coordinator =
            coordinator_new(&host, job, job->daemon->id, job->world_size, job->timeout_ms);
    return job->coordinator ? 0 : error_memory(err);
}

static char *text_of(ProtobufCBinaryData bytes) {
    return strndup(bytes.len ? (const char *)bytes.data : "", bytes.len);
}

int post_open(struct job *job, const Pb__Hello *hello, struct error *err) {
    if (hello->coordinator.len) {
        /* Rank 0's own daemon dials too: it cannot tell from an address that it is meant. */
        char *coordinator = text_of(hello->coordinator);
        int r = coordinator ? peers_join(job, coordinator, err) : error_memory(err);
        free(coordinator);
        return r;
    }
    int r = coordinate(job, err);
    if (r < 0)
        return r;
    job->member = coordinator_add_member(job->coordinator, job->daemon->node, NULL);
    return job->member != NO_INDEX ? 0 : error_memory(err);
}

int post_host(struct job *job, const Pb__Hello *hello, struct buffer *ticket, struct error *err) {
    int r = coordinate(job, err);
    if (r < 0 || !hello->ticket_host.len)
        return r;
    char *text = text_of(hello->rejoining ? hello->ticket : hello->ticket_host);
    if (!text)
        return error_memory(err);
    r = hello->rejoining ? peers_invite_again(job, text, err)
                         : peers_invite(job, text, ticket, err);
    free(text);
    return r;
}

void post_give_up(struct job *job, const struct error *cause) {
    if (job->uplink)
        uplink_hang_up(job->uplink);
    else
        coordinator_lose(job->coordinator, job->member, cause);
    job_abandon(job, true, cause);
}

void post_tick(struct job *job) {
    if (job->mail_lost) {
        struct error err;
        error_format(&err, -ENOMEM, 0, "dcpd on node %s ran out of memory", job->daemon->node);
        job->mail_lost = false;
        post_give_up(job, &err);
    }
    if (job->uplink)
        uplink_tick(job->uplink);
    downlinks_tick(job);
    if (job->coordinator)
        coordinator_tick(job->coordinator);
}

bool post_busy(const struct job *job) {
    return job->mail || (job->uplink && uplink_busy(job->uplink)) || downlinks_busy(job) ||
           (job->coordinator && coordinator_busy(job->coordinator));
}

void post_close(struct job *job) {
    uplink_close(job->uplink);
    downlinks_close(job);
    peers_leave(job);
    coordinator_free(job->coordinator);
}
