#include "daemon/coordinator/replicas.h"

struct seen {
    uint32_t digest;
    bool named;
};

void replicas_compare(const struct job_plan *plan, Pb__Report *const *ready, struct buffer *names) {
    struct intern paths = {0};
    VEC(struct seen) seen = {0};
    bool ok = true;
    for (size_t member = 0; member < plan->member_count; member++) {
        const struct layout *layout = &plan->members[member].layout->layout;
        for (size_t i = 0; ok && i < ready[member]->n_digests; i++) {
            uint32_t leaf = (uint32_t)(ready[member]->digests[i] >> 32), number;
            uint32_t digest = (uint32_t)ready[member]->digests[i];
            int added = leaf < layout->leaves.count
                            ? intern_add(&paths, layout_path(layout, leaf), &number)
                            : -1;
            ok = added == 0 || (added > 0 && vec_push(&seen, (struct seen){digest, false}));
            if (ok && number < seen.count && seen.at[number].digest != digest &&
                !seen.at[number].named) {
                seen.at[number].named = true;
                path_list(layout_path(layout, leaf), names);
            }
        }
    }
    if (names->failed)
        buffer_free(names);
    intern_free(&paths);
    vec_free(&seen);
}
