/* The functions of dcp.h by which a rank publishes its step. common/net/step_page.h describes how
 * that works. */
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/lib/client.h"
#include "common/base/machine.h"
#include "common/net/step_page.h"

enum {
    TARGET_TIMEOUT_MS = 1000 /* several of the daemon's ticks */
};

_Static_assert(REQUESTED_SAVE == DCP_STEP_SAVE && REQUESTED_STOP == DCP_STEP_STOP,
               "the same flags");

int dcp_steps_begin(dcp_client *client) {
    struct error *err = last_error();
    int r = client_check(client, err);
    if (r < 0)
        return r;
    if (client->steps.page)
        return error_set(err, -EBUSY, "this job is counting steps already; end that first");
    struct step_page *step_page = MAP_FAILED;
    int descriptor = memfd_create("dcpd-step-page", MFD_CLOEXEC | MFD_ALLOW_SEALING);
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
    client->steps.page = step_page;
    client->steps.descriptor = descriptor;
    step_state_announce(&client->steps, &client->sender);
    pthread_mutex_unlock(&client->mutex);
    return 0;
}

void dcp_steps_end(dcp_client *client) {
    if (client->fork_state.in_child || !client->steps.page)
        return;
    Pb__Steps steps = PB__STEPS__INIT;
    pthread_mutex_lock(&client->mutex);
    sender_send(&client->sender, TO_DAEMON(0, STEPS, steps, &steps), -1);
    struct step_page *step_page = atomic_exchange(&client->steps.page, NULL);
    while (atomic_load(&client->steps.page_users))
        sched_yield();
    munmap(step_page, sizeof *step_page);
    close(client->steps.descriptor);
    pthread_mutex_unlock(&client->mutex);
    client->steps.save_requested = false;
}

static bool is_connected(dcp_client *client) {
    pthread_mutex_lock(&client->mutex);
    bool connected = !client->disconnect_cause.code;
    pthread_mutex_unlock(&client->mutex);
    return connected;
}

/* The daemon releases the ranks when it has chosen a target step, or has lost the coordinator. */
static void wait_while_held(dcp_client *client) {
    atomic_store(&client->steps.waiting, true);
    while (atomic_load(&client->steps.page->held) && is_connected(client))
        usleep(50);
    atomic_store(&client->steps.waiting, false);
}

/* Waits for the daemon to choose a step for a new request. Otherwise a fast loop would run on, or
 * end, before the daemon's next tick. A request that is still unserved afterwards remains, but
 * delays no further step. */
static void await_target(dcp_client *client) {
    uint64_t deadline_ms = now_ms() + TARGET_TIMEOUT_MS;
    while (step_page_unserved(client->steps.page) && is_connected(client) && now_ms() < deadline_ms)
        usleep(500);
}

int dcp_step(dcp_client *client, int64_t step) {
    struct step_page *step_page = client->steps.page;
    if (client->fork_state.in_child || !step_page)
        return error_set(last_error(), -EINVAL, "call dcp_steps_begin() first, in this process");
    int64_t last = atomic_load_explicit(&step_page->step, memory_order_relaxed);
    if (step <= last)
        return error_set(last_error(), -EINVAL,
                         "steps must count upwards from 0, but %" PRId64 " came after %" PRId64,
                         step, last);
    if (atomic_load(&client->steps.new_request) &&
        atomic_exchange(&client->steps.new_request, false))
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
    client->steps.save_requested = due;
    return due;
}

int dcp_request_save(dcp_client *client, unsigned flags) {
    if (!client || client->fork_state.in_child ||
        (flags & ~(unsigned)(DCP_STEP_SAVE | DCP_STEP_STOP)))
        return -EINVAL;
    if (client->connection.over_tcp)
        return -ENOTSUP;
    atomic_fetch_add(&client->steps.page_users, 1);
    struct step_page *step_page = client->steps.page;
    if (step_page && flags) {
        atomic_fetch_or(&step_page->wanted, flags);
        atomic_store(&client->steps.new_request, true);
    }
    atomic_fetch_sub(&client->steps.page_users, 1);
    return step_page ? 0 : -EINVAL;
}

int dcp_ask_save(dcp_client *client) {
    struct error *err = last_error();
    if (client->connection.over_tcp)
        return error_set(err, -ENOTSUP,
                         "a rank that reaches dcpd over TCP shares no memory with it, so saves "
                         "cannot be asked for or timed; save every so many steps instead");
    Dcpd__SaveRequest request = DCPD__SAVE_REQUEST__INIT;
    int r = client_check(client, err);
    if (r < 0)
        return r;
    pthread_mutex_lock(&client->mutex);
    if (client->disconnect_cause.code &&
        now_ms() - client->disconnected_ms >= rejoin_timeout_ms(client->connection.silence_ms))
        r = error_copy(err, &client->disconnect_cause);
    sender_send(&client->sender, TO_DAEMON(0, SAVE, save, &request), -1);
    pthread_mutex_unlock(&client->mutex);
    return r;
}
