/* The functions of dcp.h by which a rank publishes its progress; common/net/step_page.h has the
 * idea. */
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/lib/client.h"
#include "common/base/machine.h"
#include "common/net/step_page.h"

enum {
    REQUEST_PATIENCE_MS = 1000 /* several of the daemon's ticks */
};

_Static_assert(REQUESTED_SAVE == DCP_STEP_SAVE && REQUESTED_STOP == DCP_STEP_STOP,
               "the same flags");

void steps_announce(dcp_client *client) {
    Pb__Steps steps = PB__STEPS__INIT;
    steps.counting = true;
    if (!client->step_page || client->line.over_tcp)
        return;
    /* A daemon that has died cannot let go. */
    atomic_store(&client->step_page->held, 0);
    client_tell(client, TO_DAEMON(0, STEPS, steps, &steps), client->step_page_descriptor);
}

int dcp_steps_begin(dcp_client *client) {
    struct error *err = last_error();
    int r = client_check(client, err);
    if (r < 0)
        return r;
    if (client->step_page)
        return error_set(err, -EBUSY, "this job is counting steps already; end that first");
    struct step_page *step_page = MAP_FAILED;
    int descriptor = memfd_create("dcpd-step page", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor >= 0 && ftruncate(descriptor, sizeof *step_page) == 0 &&
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        step_page =
            mmap(NULL, sizeof *step_page, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (step_page == MAP_FAILED) {
        r = error_system(err, -errno, "sharing a page with dcpd");
        if (descriptor >= 0)
            close(descriptor);
        return r;
    }
    atomic_init(&step_page->step, -1);
    pthread_mutex_lock(&client->mutex);
    client->step_page = step_page;
    client->step_page_descriptor = descriptor;
    steps_announce(client);
    pthread_mutex_unlock(&client->mutex);
    return 0;
}

void dcp_steps_end(dcp_client *client) {
    if (client->forked || !client->step_page)
        return;
    Pb__Steps steps = PB__STEPS__INIT;
    pthread_mutex_lock(&client->mutex);
    client_tell(client, TO_DAEMON(0, STEPS, steps, &steps), -1);
    struct step_page *step_page = atomic_exchange(&client->step_page, NULL);
    while (atomic_load(&client->requesting))
        sched_yield();
    munmap(step_page, sizeof *step_page);
    close(client->step_page_descriptor);
    pthread_mutex_unlock(&client->mutex);
    client->requested = false;
}

static bool is_connected(dcp_client *client) {
    pthread_mutex_lock(&client->mutex);
    bool connected = !client->broken.code;
    pthread_mutex_unlock(&client->mutex);
    return connected;
}

/* The daemon lets go when it has a target, or has lost the coordinator. */
static void wait_while_held(dcp_client *client) {
    atomic_store(&client->held, true);
    while (atomic_load(&client->step_page->held) && is_connected(client))
        usleep(50);
    atomic_store(&client->held, false);
}

/* Otherwise a quick loop would run on, or end, before the daemon's next tick. A request that is
 * still unserved afterwards stands, and holds up no further step. */
static void await_target(dcp_client *client) {
    uint64_t deadline_ms = now_ms() + REQUEST_PATIENCE_MS;
    while (step_page_unserved(client->step_page) && is_connected(client) && now_ms() < deadline_ms)
        usleep(500);
}

int dcp_step(dcp_client *client, int64_t step) {
    struct step_page *step_page = client->step_page;
    if (client->forked || !step_page)
        return error_set(last_error(), -EINVAL, "call dcp_steps_begin() first, in this process");
    int64_t last = atomic_load_explicit(&step_page->step, memory_order_relaxed);
    if (step <= last)
        return error_set(last_error(), -EINVAL,
                         "steps must count upwards from 0, but %" PRId64 " came after %" PRId64,
                         step, last);
    if (atomic_load(&client->new_request) && atomic_exchange(&client->new_request, false))
        await_target(client);
    atomic_store(&step_page->step, step);
    if (atomic_load(&step_page->held))
        wait_while_held(client);

    int due = 0;
    for (uint32_t next = step_page->taken; next != step_page->posted; step_page->taken = ++next) {
        const struct step_target *target = &step_page->targets[next % STEP_TARGETS_MAX];
        if (target->step > step)
            break;
        due |= DCP_STEP_SAVE | (target->stop ? DCP_STEP_STOP : 0);
        atomic_fetch_and(&step_page->wanted, ~(uint32_t)due);
    }
    client->requested = due;
    return due;
}

int dcp_request_save(dcp_client *client, unsigned flags) {
    if (!client || client->forked || (flags & ~(unsigned)(DCP_STEP_SAVE | DCP_STEP_STOP)))
        return -EINVAL;
    if (client->line.over_tcp)
        return -ENOTSUP;
    atomic_fetch_add(&client->requesting, 1);
    struct step_page *step_page = client->step_page;
    if (step_page && flags) {
        atomic_fetch_or(&step_page->wanted, flags);
        atomic_store(&client->new_request, true);
    }
    atomic_fetch_sub(&client->requesting, 1);
    return step_page ? 0 : -EINVAL;
}

int dcp_ask_save(dcp_client *client) {
    struct error *err = last_error();
    if (client->line.over_tcp)
        return error_set(err, -ENOTSUP,
                         "a rank that reaches dcpd over TCP shares no memory with it, so saves "
                         "cannot be asked for or timed; save every so many steps instead");
    Dcpd__SaveRequest request = DCPD__SAVE_REQUEST__INIT;
    int r = client_check(client, err);
    if (r < 0)
        return r;
    pthread_mutex_lock(&client->mutex);
    if (client->broken.code &&
        now_ms() - client->lost_ms >= rejoin_timeout_ms(client->line.silence_ms))
        r = error_copy(err, &client->broken);
    client_tell(client, TO_DAEMON(0, SAVE, save, &request), -1);
    pthread_mutex_unlock(&client->mutex);
    return r;
}
