/* Looking into a pickle that has been parsed. */
#include "common/source/pickle.h"

static bool is(const struct pickle *pickle, uint32_t object, enum object_kind kind) {
    return pickle_get(pickle, object)->kind == kind;
}

uint32_t pickle_item(const struct pickle *pickle, uint32_t object, uint32_t position) {
    uint32_t cell = pickle_get(pickle, object)->first;
    while (position--)
        pickle_next(pickle, &cell);
    return pickle_next(pickle, &cell);
}

static uint32_t lookup(const struct pickle *pickle, uint32_t dict, const char *key) {
    /* Only an object's few attributes are looked up here, so the search of a huge dict is cut
     * short. */
    enum {
        MOST = 64
    };
    uint32_t cell = is(pickle, dict, OBJECT_DICT) ? pickle_get(pickle, dict)->first : 0;
    for (unsigned i = 0; cell && i < MOST; i++) {
        struct span name = pickle_text(pickle, pickle_next(pickle, &cell));
        uint32_t value = pickle_next(pickle, &cell);
        if (span_equal(name, span_of(key)))
            return value;
    }
    return 0;
}

uint32_t pickle_state(const struct pickle *pickle, uint32_t call) {
    return is(pickle, call, OBJECT_CALL) ? pickle_get(pickle, call)->state : 0;
}

uint32_t pickle_attribute(const struct pickle *pickle, uint32_t call, const char *name) {
    uint32_t state = pickle_state(pickle, call);
    /* The state of a class with __slots__ is a pair, whose second item has the attributes. */
    return lookup(pickle, is(pickle, state, OBJECT_TUPLE) ? pickle_item(pickle, state, 1) : state,
                  name);
}

uint32_t pickle_argument(const struct pickle *pickle, uint32_t call, uint32_t position) {
    return is(pickle, call, OBJECT_CALL)
               ? pickle_item(pickle, pickle_item(pickle, call, 1), position)
               : 0;
}

struct span pickle_text(const struct pickle *pickle, uint32_t object) {
    const struct pickle_object *at = pickle_get(pickle, object);
    return at->kind == OBJECT_TEXT ? (struct span){at->bytes, at->count} : (struct span){0};
}

bool pickle_natural(const struct pickle *pickle, uint32_t object, uint64_t *number) {
    const struct pickle_object *at = pickle_get(pickle, object);
    *number = (uint64_t)at->integer;
    return at->kind == OBJECT_INT && at->integer >= 0;
}

struct span pickle_name(const struct pickle *pickle, uint32_t global) {
    return pickle_text(pickle,
                       is(pickle, global, OBJECT_GLOBAL) ? pickle_item(pickle, global, 1) : 0);
}

bool pickle_calls(const struct pickle *pickle, uint32_t call, const char *name) {
    return is(pickle, call, OBJECT_CALL) &&
           span_equal(pickle_name(pickle, pickle_item(pickle, call, 0)), span_of(name));
}

bool pickle_sizes(const struct pickle *pickle, uint32_t object, uint64_t *sizes, unsigned *count) {
    if (pickle_calls(pickle, object, "Size"))
        object = pickle_argument(pickle, object, 0);
    const struct pickle_object *at = pickle_get(pickle, object);
    if ((at->kind != OBJECT_TUPLE && at->kind != OBJECT_LIST) || at->count > MAX_DIMS)
        return false;
    *count = at->count;
    for (uint32_t i = 0, cell = at->first; i < *count; i++)
        if (!pickle_natural(pickle, pickle_next(pickle, &cell), &sizes[i]))
            return false;
    return true;
}

uint32_t pickle_entries(const struct pickle *pickle, uint32_t dict) {
    uint32_t cell = pickle_get(pickle, dict)->first;
    if (!pickle_calls(pickle, dict, "OrderedDict"))
        return is(pickle, dict, OBJECT_DICT) ? cell : 0;
    pickle_next(pickle, &cell);
    pickle_next(pickle, &cell);
    return cell;
}
