#include "daemon/core/coordinator/relay_groups.h"

#include "common/base/hash.h"
#include "common/base/intern.h"

/* Starting NCCL takes seconds, which only a load that storage would hold up for longer wins back.
 */
#define LEAST_SHARED GIB
#define LEAST_SPARED (8 * GIB)

struct edge {
    uint64_t file, fingerprint, at;
    uint32_t member;
    bool opens;
};

/* Members that all want some ranges, which no other does. */
struct party {
    vec_u32 members;
    vec_u64 ranges;
    uint64_t bytes;
};

struct sweep {
    VEC(struct edge) edges;
    vec_u32 active;
    uint32_t *places;     /* of each member among those */
    uint64_t fingerprint; /* of those */
    struct intern fingerprints;
    VEC(struct party) parties;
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

/* False if a member's ranges overlap or are empty. */
static bool cross(struct sweep *sweep, const struct edge *edge) {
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
    if (added < 0 || (added && (!vec_push(&sweep->parties, (struct party){0}) ||
                                !vec_append(&vec_last(&sweep->parties)->members, sweep->active.at,
                                            sweep->active.count))))
        return false;
    struct party *party = &sweep->parties.at[number];
    party->bytes += end - from->at;
    return file_range_add(&party->ranges,
                          (struct file_range){from->file, from->fingerprint, from->at, end});
}

static uint64_t spared_by(const struct party *party) {
    return party->bytes * (party->members.count - 1);
}

static int compare_parties(const void *left, const void *right) {
    return COMPARE(spared_by(right), spared_by(left));
}

static bool relay_place(struct relay_groups *groups, struct party *party,
                        const Pb__FileRanges *const *wanted) {
    bool eager = true, free = true;
    size_t count = party->members.count;
    for (size_t i = 0; i < count; i++) {
        eager &= wanted[party->members.at[i]]->eager;
        free &= groups->places[party->members.at[i]].group == NO_INDEX;
    }
    if (!free || (!eager && (party->bytes < LEAST_SHARED || spared_by(party) < LEAST_SPARED)))
        return true;
    if (!vec_push(&groups->lists, party->ranges))
        return false;
    party->ranges = (vec_u64){0};
    for (size_t relays = divide_up(count, MAX_RELAY), first = 0; relays; relays--) {
        uint32_t size = (uint32_t)((count - first) / relays);
        for (uint32_t rank = 0; rank < size; rank++)
            groups->places[party->members.at[first + rank]] = (struct relay_place){
                party->members.at[first], (uint32_t)groups->lists.count - 1, rank, size};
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
        ok = cross(&sweep, edge) && (sweep.active.count < 2 || edge[1].at == edge->at ||
                                     add_shared(&sweep, edge, edge[1].at));
    }
    if (ok && sweep.parties.count)
        qsort(sweep.parties.at, sweep.parties.count, sizeof *sweep.parties.at, compare_parties);
    for (size_t i = 0; i < sweep.parties.count; i++) {
        ok = ok && relay_place(groups, &sweep.parties.at[i], wanted);
        vec_free(&sweep.parties.at[i].members);
        vec_free(&sweep.parties.at[i].ranges);
    }
    if (!ok || !groups->lists.count)
        relay_groups_free(groups);
    vec_free(&sweep.edges);
    vec_free(&sweep.active);
    free(sweep.places);
    intern_free(&sweep.fingerprints);
    vec_free(&sweep.parties);
}

void relay_groups_free(struct relay_groups *groups) {
    for (size_t i = 0; i < groups->lists.count; i++)
        vec_free(&groups->lists.at[i]);
    vec_free(&groups->lists);
    free(groups->places);
    groups->places = NULL;
}
