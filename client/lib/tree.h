/* The nodes of a nested state. */
#pragma once

#include "client/include/dcp.h"
#include "common/base/error.h"
#include "common/base/intern.h"

struct dcp_tree {
    enum dcp_tree_kind kind;
    VEC(dcp_tree *) children;
    struct intern keys;    /* of a mapping or of ranks: encoded, and numbered like the children */
    struct buffer encoded; /* a value; or what dcp_tree_value() last made of a container */

    /* A tensor, and the memory that it points to. */
    struct dcp_tensor tensor;
    uint64_t *numbers;
};

/* Valid until the container changes. */
struct dcp_key tree_key(const dcp_tree *container, size_t child);
