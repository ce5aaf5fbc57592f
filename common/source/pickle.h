/* Reads Python's pickles, protocols 2 to 5, as inert data. A call in a pickle is recorded, and
 * never made. */
#pragma once

#include "common/base/error.h"
#include "common/base/vec.h"
#include "common/tensor/box.h"

enum object_kind {
    OBJECT_ABSENT, /* object 0, which every lookup gives for what is not there */
    OBJECT_NONE,
    OBJECT_BOOL,
    OBJECT_INT,
    OBJECT_REAL,
    OBJECT_TEXT,
    OBJECT_BYTES,
    OBJECT_TUPLE,
    OBJECT_LIST,
    OBJECT_DICT,       /* its items are keys and values in turn */
    OBJECT_GLOBAL,     /* its items are a module and a name */
    OBJECT_CALL,       /* its items are the callee and its arguments, then whatever was put in */
    OBJECT_PERSISTENT, /* its item is an id */
    OBJECT_OTHER,
};

struct pickle_object {
    enum object_kind kind : 8;
    uint8_t maker, filler; /* the opcodes with which pickle_write() makes it and adds its items */
    uint32_t count;        /* of its items or bytes */
    uint32_t first, last;  /* the ends of its chain of cells */
    union {
        int64_t integer;
        double real;
        const uint8_t *bytes;
        uint32_t state; /* of a call */
    };
};

struct cell {
    uint32_t object, next;
};

/* Objects refer to each other by number, and may contain themselves. */
struct pickle {
    VEC(struct pickle_object) objects;
    VEC(struct cell) cells;
    uint32_t top;
    size_t size; /* of the bytes that have been parsed */
};

/* Borrows the bytes. The zeroed pickle needs pickle_free() even on failure. */
int pickle_parse(struct pickle *pickle, struct span bytes, struct error *err);
void pickle_free(struct pickle *pickle);

/* Appends a pickle of one object, and lists the persistent objects in it. Returns false if the
 * object is nested too deeply or malformed. */
bool pickle_write(const struct pickle *pickle, uint32_t object, struct buffer *out,
                  vec_u32 *persistent);

static inline const struct pickle_object *pickle_get(const struct pickle *pickle, uint32_t object) {
    return &pickle->objects.at[object];
}

/* Takes the next item off a chain that starts at an object's `first`. Returns 0 at the end. */
static inline uint32_t pickle_next(const struct pickle *pickle, uint32_t *cell) {
    struct cell at = pickle->cells.at[*cell];
    *cell = at.next;
    return at.object;
}

/* These accept any object. If it is not of the kind that they expect, they return an empty span, 0
 * or false. */
uint32_t pickle_item(const struct pickle *pickle, uint32_t object, uint32_t position);
uint32_t pickle_attribute(const struct pickle *pickle, uint32_t call, const char *name);
uint32_t pickle_state(const struct pickle *pickle, uint32_t call);
uint32_t pickle_argument(const struct pickle *pickle, uint32_t call, uint32_t position);
struct span pickle_text(const struct pickle *pickle, uint32_t object);
bool pickle_natural(const struct pickle *pickle, uint32_t object, uint64_t *number);

/* Returns the first cell of the keys and values of a dict or an OrderedDict. */
uint32_t pickle_entries(const struct pickle *pickle, uint32_t dict);

/* Returns a global's name without its module. */
struct span pickle_name(const struct pickle *pickle, uint32_t global);
bool pickle_calls(const struct pickle *pickle, uint32_t call, const char *name);

/* Reads a tuple, list or torch.Size of up to MAX_DIMS non-negative numbers. */
bool pickle_sizes(const struct pickle *pickle, uint32_t object, uint64_t *sizes, unsigned *count);
