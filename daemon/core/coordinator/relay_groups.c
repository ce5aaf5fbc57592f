#include "daemon/core/coordinator/relay_groups.h"

#include "common/base/hash.h"
#include "common/base/intern.h"

/* Starting NCCL takes seconds, so a relay pays off only if it saves storage longer than that. */
#define LEAST_SHARED GIB
#define LEAST_SAVED (8 * GIB)

struct edge {
    uint64_t file, fingerprint, at;
    uint32_t member;
    bool opens;
};

/* A set of members, and the ranges that exactly those members want. */
struct member_set {
    vec_u32 members;
    vec_u64 ranges;
    uint64_t bytes;
};

/* The state of a sweep line over the starts and ends of all members' ranges. */
struct sweep {
    VEC(struct edge) edges;
    vec_u32 active;
    uint32_t *places;     /* each member's index in `active` */
    uint64_t fingerprint; /* of the set of active members */
    struct intern fingerprints;
    VEC(struct member_set) sets;
};

static int compare_edges(const void *left, const void *right) {
    const struct edge *a = left, *b = right;
    return a->file != b->file                 ? COMPARE(a->file, b->file)
           : a->fingerprint != b->fingerprint ? COMPARE(a->fingerprint, b->fingerprint)
           : a->at != b->at                   ? COMPARE(a->at, b->at)
                                              : COMPARE(a->opens, b->opens);
}

static bool add_edges(struct sweep *sweep, const Pb__FileRanges *wanted, uint32_t member) {
    for (size_t i = 0; i < file_range_count(wanted); i++) {
        struct file_range at = file_range_at(wanted, i);
        if (!vec_push(&sweep->edges,
                      (struct edge){at.file, at.fingerprint, at.begin, member, true}) ||
            !vec_push(&sweep->edges, (struct edge){at.file, at.fingerprint, at.end, member, false}))
            return false;
    }
    return true;
}

/* Updates the active members for the edge. Returns false if a member's ranges overlap or are
 * empty. */
static bool cross_edge(struct sweep *sweep, const struct edge *edge) {
    uint32_t *place = &sweep->places[edge->member];
    if (edge->opens != (*place == NO_INDEX))
        return false;
    sweep->fingerprint ^=
        hash_short((struct span){(const uint8_t *)&edge->member, sizeof edge->member});
    if (edge->opens) {
        *place = (uint32_t)sweep->active.count;
        return vec_push(&sweep->active, edge->member);
    }
    uint32_t last = sweep->active.at[--sweep->active.count];
    sweep->active.at[*place] = last;
    sweep->places[last] = *place;
    *place = NO_INDEX;
    return true;
}

static bool add_shared(struct sweep *sweep, const struct edge *from, uint64_t end) {
    uint32_t number;
    struct span key = {(const uint8_t *)&sweep->fingerprint, sizeof sweep->fingerprint};
    int added = intern_add(&sweep->fingerprints, key, &number);
    if (added < 0 || (added && (!vec_push(&sweep->sets, (struct member_set){0}) ||
                                !vec_append(&vec_last(&sweep->sets)->members, sweep->active.at,
                                            sweep->active.count))))
        return false;
    struct member_set *set = &sweep->sets.at[number];
    set->bytes += end - from->at;
    return file_range_add(&set->ranges,
                          (struct file_range){from->file, from->fingerprint, from->at, end});
}

static uint64_t reads_saved_by(const struct member_set *set) {
    return set->bytes * (set->members.count - 1);
}

static int compare_sets(const void *left, const void *right) {
    return COMPARE(reads_saved_by(right), reads_saved_by(left));
}

static bool form_relays(struct relay_groups *groups, struct member_set *set,
                        const Pb__FileRanges *const *wanted) {
    bool eager = true, free = true;
    size_t count = set->members.count;
    for (size_t i = 0; i < count; i++) {
        eager &= wanted[set->members.at[i]]->eager;
        free &= groups->places[set->members.at[i]].group == NO_INDEX;
    }
    if (!free || (!eager && (set->bytes < LEAST_SHARED || reads_saved_by(set) < LEAST_SAVED)))
        return true;
    if (!vec_push(&groups->lists, set->ranges))
        return false;
    set->ranges = (vec_u64){0};
    for (size_t relays = divide_up(count, MAX_RELAY), first = 0; relays; relays--) {
        uint32_t size = (uint32_t)((count - first) / relays);
        for (uint32_t rank = 0; rank < size; rank++)
            groups->places[set->members.at[first + rank]] = (struct relay_place){
                set->members.at[first], (uint32_t)groups->lists.count - 1, rank, size};
        first += size;
    }
    return true;
}

void relay_groups_choose(struct relay_groups *groups, const Pb__FileRanges *const *wanted,
                         size_t count) {
    struct sweep sweep = {.places = new_array(count, sizeof *sweep.places)};
    bool ok = sweep.places && (groups->places = new_array(count, sizeof *groups->places));
    for (uint32_t member = 0; ok && member < count; member++) {
        groups->places[member].group = sweep.places[member] = NO_INDEX;
        ok = add_edges(&sweep, wanted[member], member);
    }
    if (ok && sweep.edges.count)
        qsort(sweep.edges.at, sweep.edges.count, sizeof *sweep.edges.at, compare_edges);
    for (size_t i = 0; ok && i + 1 < sweep.edges.count; i++) {
        const struct edge *edge = &sweep.edges.at[i];
        ok = cross_edge(&sweep, edge) && (sweep.active.count < 2 || edge[1].at == edge->at ||
                                          add_shared(&sweep, edge, edge[1].at));
    }
    if (ok && sweep.sets.count)
        qsort(sweep.sets.at, sweep.sets.count, sizeof *sweep.sets.at, compare_sets);
    for (size_t i = 0; i < sweep.sets.count; i++) {
        ok = ok && form_relays(groups, &sweep.sets.at[i], wanted);
        vec_free(&sweep.sets.at[i].members);
        vec_free(&sweep.sets.at[i].ranges);
    }
    if (!ok || !groups->lists.count)
        relay_groups_free(groups);
    vec_free(&sweep.edges);
    vec_free(&sweep.active);
    free(sweep.places);
    intern_free(&sweep.fingerprints);
    vec_free(&sweep.sets);
}

void relay_groups_free(struct relay_groups *groups) {
    for (size_t i = 0; i < groups->lists.count; i++)
        vec_free(&groups->lists.at[i]);
    vec_free(&groups->lists);
    free(groups->places);
    groups->places = NULL;
}
