/* Attempts, and the passing of time. */
#include "tests/simulation/simulation.h"

enum {
    LINGER_MS = 3600000,
    /* Every call may time out, and the last flush may be tried again. */
    ATTEMPT_LIMIT_MS = 4 * MAX_CALLS * TIMEOUT_MS,
};

struct world world;

bool goes_wrong(void) {
    return world.trouble && draw(world.trouble) == 0;
}

uint64_t world_now_ms(void) {
    return world.now_ms;
}

static void start_machine(struct machine *machine) {
    *machine = (struct machine){.replicating = NO_STEP};
    cache_policy_init(&machine->cache, &simulated_cache_host, 1, LINGER_MS);
}

static void stop_machine(struct machine *machine) {
    snapshots_clear(&machine->cache);
    message_free(machine->offers);
    if (world.lease_holder == machine)
        world.lease_holder = NULL;
}

void world_begin(uint32_t machine_count, unsigned trouble) {
    world = (struct world){.now_ms = 1,
                           .trouble = trouble,
                           .machines = new_array(machine_count, sizeof *world.machines),
                           .machine_count = machine_count,
                           .root_id = 1};
    if (!world.machines)
        abort();
    for (uint32_t i = 0; i < machine_count; i++)
        start_machine(&world.machines[i]);
}

void world_end(void) {
    for (uint32_t i = 0; i < world.machine_count; i++)
        stop_machine(&world.machines[i]);
    free(world.machines);
    vec_free(&world.storage);
}

static void start_attempt(uint32_t node_count, uint64_t call_count) {
    world.attempt++;
    world.nodes = new_array(node_count, sizeof *world.nodes);
    world.node_count = node_count;
    world.call_count = call_count;
    world.world_size = 0;
    world.ending = world.machine_lost = world.flush_failed = world.replication_failed = false;
    world.complete = world.replicated = world.inherited_replicated = -1;
    memset(world.calls, 0, sizeof world.calls);
    uint32_t first_machine = draw(3) ? 0 : (uint32_t)draw(world.machine_count);
    for (uint32_t i = 0; i < node_count; i++) {
        uint32_t machine = (first_machine + i) % world.machine_count;
        world.nodes[i] = (struct node){.machine = &world.machines[machine],
                                       .trainer_count = 1 + machine % NODE_RANKS_MAX,
                                       .number = NO_INDEX};
        world.world_size += world.nodes[i].trainer_count;
    }
    struct checkpoint_id first_id = {(uint64_t)world.attempt, (uint64_t)world.attempt << 32};
    world.coordinator =
        coordinator_new(&simulated_coordinator_host, NULL, first_id, world.world_size, TIMEOUT_MS);
    for (uint32_t i = 0, rank = 0; i < node_count; rank += world.nodes[i++].trainer_count) {
        struct job_settings job = {.name = strdup("job"),
                                   .world_size = world.world_size,
                                   .timeout_ms = TIMEOUT_MS,
                                   .silence_ms = TIMEOUT_MS};
        member_init(&world.nodes[i].member, &simulated_member_host, job, NULL);
        trainers_start(&world.nodes[i], rank);
    }
}

static void do_coordinator_work(void) {
    struct work *work = world.works.at[--world.works.count];
    work->run(work);
    work->done(work);
}

/* At most one node of an attempt fails so, since one replica allows no more. */
static void fail_node_at_times(struct node *node) {
    if (world.machine_lost || node->number == NO_INDEX || !goes_wrong() ||
        draw(node == world.nodes ? 30 : 100))
        return;
    world.ending = true;
    if (draw(3) == 0) {
        node->cut_off = true;
        return;
    }
    node->dead = world.machine_lost = true;
    node->member.cache = NULL;
    stop_machine(node->machine);
    start_machine(node->machine);
}

static void sweep(void) {
    for (uint32_t i = 0; i < world.node_count; i++) {
        struct node *node = &world.nodes[i];
        if (!node->dead)
            fail_node_at_times(node);
        if (node->dead)
            continue;
        trainers_sweep(node);
        node_sweep(node);
        machine_sweep(node);
        struct error ignored;
        member_tick(&node->member, &ignored);
        cache_policy_tick(&node->machine->cache);
    }
    network_sweep();
    world.now_ms += SWEEP_MS;
    if (world.nodes[0].dead)
        return;
    if (world.works.count && draw(3) == 0)
        do_coordinator_work();
    coordinator_tick(world.coordinator);
}

static bool is_over(void) {
    for (uint32_t i = 0; i < world.node_count; i++) {
        const struct node *node = &world.nodes[i];
        if (!node->dead && (node->member.connected_ranks || member_open_rounds(&node->member) ||
                            !cache_policy_is_idle(&node->machine->cache)))
            return false;
    }
    return world.nodes[0].dead || (!coordinator_busy(world.coordinator) && network_is_quiet());
}

static void clear_attempt(void) {
    while (world.works.count)
        do_coordinator_work();
    coordinator_free(world.coordinator);
    network_clear();
    for (uint32_t i = 0; i < world.node_count; i++) {
        member_free(&world.nodes[i].member);
        for (uint32_t t = 0; t < world.nodes[i].trainer_count; t++)
            shared_layout_unref(world.nodes[i].trainers[t].layout);
    }
    vec_free(&world.works);
    message_free(world.resumed);
    world.resumed = NULL;
    free(world.nodes);
}

void world_run_attempt(uint32_t node_count, uint64_t call_count) {
    start_attempt(node_count, call_count);
    for (uint64_t limit = world.now_ms + ATTEMPT_LIMIT_MS; !*world.violation && !is_over();) {
        sweep();
        check_steps_survive();
        promise(world.now_ms < limit, "the job hangs");
    }
    check_attempt_ended_well();
    clear_attempt();
}
