/* The nodes of a nested state. */
#pragma once

#include "client/include/dcp.h"
#include "common/base/error.h"
#include "common/base/intern.h"

struct dcp_tree {
    enum dcp_tree_kind kind;
    VEC(dcp_tree *) children;
    struct intern keys; /* of a mapping or of ranks: the encoded keys, numbered like the children */
    struct buffer encoded; /* a value, or the last result of dcp_tree_value() for a container */

    /* For a tensor. `numbers` holds the arrays that `tensor` points to. */
    struct dcp_tensor tensor;
    uint64_t *numbers;
};

/* Returns a child's key, which is valid until the container changes. */
struct dcp_key tree_key(const dcp_tree *container, size_t child);
