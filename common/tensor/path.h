/* Key paths: the way from the top of a state down to a leaf. An encoded path is its keys end to
 * end, so a path leads through another exactly when its bytes start with the other's. */
#pragma once

#include "common/base/text.h"

enum {
    MAX_DEPTH = 128
};

/* The numbers are those of enum dcp_key_kind in dcp.h and are stored in manifests. */
enum key_kind {
    KEY_NAME = 1,   /* a string key of a mapping */
    KEY_NUMBER = 2, /* an integer key of a mapping */
    KEY_LIST = 3,   /* a position in a list */
    KEY_TUPLE = 4,  /* a position in a tuple */
    KEY_RANK = 5,   /* the rank to which this part of the state belongs */
};

struct key {
    enum key_kind kind;
    struct span name;
    int64_t number;
};

void path_append(struct buffer *path, const struct key *key);

/* Takes the first key off `rest`. Returns false at the end, or at malformed bytes. */
bool path_next(struct span *rest, struct key *key);

int path_check(struct span path, struct error *err);

bool path_is_rank_local(struct span path);

/* The top-level key under which the Python package keeps notes of its own. */
#define NOTES_KEY "__dcpd__"

/* Appends a dotted name without the levels that PyTorch's wrappers add, such as "_orig_mod.". */
void name_unwrapped(struct span name, struct buffer *out);

/* Appends the keys joined by dots. */
void path_dotted(struct span path, struct buffer *out);

/* Appends the dotted name, with control characters escaped, and a NUL. */
void path_list(struct span path, struct buffer *out);

/* Returns the dotted name in a form that suits a message. */
struct shown show_path(struct span path);
