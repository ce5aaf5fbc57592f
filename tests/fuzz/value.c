#include "common/tensor/value.h"

#include "dcp.h"
#include "tests/fuzz/fuzz.h"

/* A tree takes exactly the valid values apart, and puts them together to valid ones. */
void fuzz_value(struct span bytes) {
    bool valid = value_is_valid(bytes);
    INSIST(!valid || is_utf8(span_of(show_value(bytes).text)));

    dcp_tree *tree;
    dcp_state *state = NULL;
    struct dcp_key path = dcp_name("v");
    struct dcp_value value = {DCP_ENCODED, .data = bytes.data, .size = bytes.size};
    INSIST(dcp_tree_new(&tree) == 0);
    if (dcp_tree_set_value(tree, &path, 1, &value) == 0) {
        INSIST(valid && dcp_tree_value(dcp_tree_get(tree, &path, 1), &value) == 0);
        INSIST(value.type != DCP_ENCODED || value_is_valid((struct span){value.data, value.size}));
        if (dcp_tree_to_state(tree, &state) == 0)
            dcp_tree_set_state(tree, state);
    }
    dcp_state_free(state);
    dcp_tree_free(tree);
}
