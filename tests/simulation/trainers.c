/* The trainers of an attempt: they resume, take a snapshot or save at each step, and close the
 * root. Any of them may be late or die. */
#include "common/tensor/layout_wire.h"
#include "dcp.h"
#include "tests/simulation/simulation.h"

enum {
    SAVE_EVERY = 4
};

/* Each rank holds one element of one tensor. A new layout makes the member send it again. */
static void make_layout(struct trainer *trainer) {
    struct layout layout = {0};
    struct buffer packed = {0};
    uint32_t leaf = add_leaf(&layout, "w", DCP_INT8, 1, (uint64_t[]){world.world_size});
    MUST(layout_add_shard(&layout, leaf, 0, (uint64_t[]){trainer->rank}, (uint64_t[]){1}, &err));
    layout_pack(&layout, &packed);
    shared_layout_unref(trainer->layout);
    MUST(shared_layout_unpack(buffer_span(&packed), &trainer->layout, &err));
    buffer_free(&packed);
    layout_free(&layout);
}

static void set_call(uint64_t sequence, enum round_kind kind, Pb__RootCall__Action action,
                     int64_t step) {
    struct call_record *call = &world.calls[sequence];
    call->kind = kind;
    pb__root_call__init(&call->root);
    call->root.action = action;
    call->root.step = step;
}

void trainers_start(struct node *node, uint32_t first_rank) {
    set_call(CALL_FIND, KIND_RESUME, PB__ROOT_CALL__ACTION__FIND, -1);
    for (uint32_t i = 0; i < node->trainer_count; i++) {
        node->trainers[i] = (struct trainer){.rank = first_rank + i, .content.step = -1};
        make_layout(&node->trainers[i]);
        ck_assert(member_add_rank(&node->member, first_rank + i, 0));
    }
}

static void count_resume(const Pb__Offer *offer) {
    bool from_replica = false;
    for (uint32_t rank = 0; rank < offer->n_holders; rank++) {
        const struct snapshot *snapshot = snapshots_find(
            &world.nodes[offer->holders[rank]].machine->cache, step_from_message(offer->step).id);
        const struct snapshot_buffer *buffer =
            snapshot ? snapshot_find_buffer(snapshot, rank) : NULL;
        from_replica |= buffer && buffer->record->replica;
    }
    world.counts.resumes_from_replicas += from_replica;
    ++*(offer->in_memory ? &world.counts.resumes_from_memory : &world.counts.resumes_from_storage);
}

/* All ranks take the first offer, so the first node that hears of the offers settles the rest of
 * the attempt's calls. */
void trainers_choose_offer(const Pb__Offers *offers) {
    if (world.calls[CALL_LOAD].kind)
        return;
    world.resumed = offers->n_offers ? message_copy(offers->offers[0]) : NULL;
    int64_t step = world.resumed ? world.resumed->step->step : -1;
    promise(step == newest_recoverable(NULL) || world.machine_lost,
            "a resume does not take the newest whole step");
    if (world.resumed)
        count_resume(world.resumed);
    world.complete = step;
    for (size_t i = 0; i < offers->n_offers; i++)
        if (offers->offers[i]->redundant)
            world.inherited_replicated =
                MAX(world.inherited_replicated, offers->offers[i]->step->step);

    set_call(CALL_LOAD, KIND_LOAD, 0, step);
    set_call(CALL_ADOPT, KIND_RESUME, PB__ROOT_CALL__ACTION__ADOPT, step);
    if (world.resumed && world.resumed->in_memory)
        world.calls[CALL_ADOPT].root.snapshot = world.resumed->step->id;
    for (uint64_t sequence = CALL_FIRST_STEP; sequence < MAX_CALLS; sequence++) {
        step++;
        set_call(sequence, KIND_SAVE,
                 step % SAVE_EVERY ? PB__ROOT_CALL__ACTION__SNAPSHOT : PB__ROOT_CALL__ACTION__SAVE,
                 step);
    }
}

static void close_root(struct node *node, struct trainer *trainer) {
    struct machine *machine = node->machine;
    if (member_open_rounds(&node->member))
        return;
    if (node->member.cache) {
        cache_policy_close(&machine->cache, true);
        cache_policy_advance(&machine->cache);
    }
    node_lose_trainer(node, trainer);
}

static void call(struct node *node, struct trainer *trainer) {
    if (trainer->next_call == CALL_ADOPT)
        promise(trainer->content.step == world.calls[CALL_ADOPT].root.step &&
                    (!world.nodes->trainers->content.attempt ||
                     same_content(trainer->content, world.nodes->trainers->content)),
                "the ranks have not all loaded the chosen step");
    if (trainer->next_call > CALL_FIRST_STEP && !member_open_rounds(&node->member) && draw(4) == 0)
        make_layout(trainer);
    node_receive_call(node, trainer);
}

void trainers_sweep(struct node *node) {
    for (uint32_t i = 0; i < node->trainer_count; i++) {
        struct trainer *trainer = &node->trainers[i];
        if (trainer->gone)
            continue;
        if (world.ending ? draw(10) == 0 : goes_wrong() && draw(200) == 0) {
            world.ending = true;
            node_lose_trainer(node, trainer);
        } else if (trainer->waiting || (world.ending && trainer->next_call <= CALL_FIRST_STEP)) {
            continue;
        } else if (trainer->late) {
            trainer->late = draw(2 * TIMEOUT_MS / SWEEP_MS);
        } else if (trainer->next_call == world.call_count) {
            close_root(node, trainer);
        } else if (!(trainer->late = goes_wrong() && draw(10) == 0) && draw(3) == 0) {
            call(node, trainer);
        }
    }
}
