#include "common/plan/scheme.h"

#include "common/tensor/dtype.h"

enum {
    MOST_NEIGHBOURS = 4096 /* how many names are searched for a scale */
};

static const struct scheme packed_schemes[] = {
    {SCHEME_GROUPED, "_blocks", "_scales", ""},
    {SCHEME_PACKED, "weight_packed", "weight_scale", "weight"},
};

/* In safetensors files, the first scheme applies to wider floats too. */
static const struct scheme fp8_schemes[] = {
    {SCHEME_SCALED, "", "_scale_inv", ""},
    {SCHEME_SCALED, "", "_scale", ""},
    {SCHEME_SCALED, ".weight", ".scale", ".weight"},
    {SCHEME_SCALED, ".weight", ".scale_weight", ".weight"},
    {SCHEME_SCALED, ".weight", ".qscale_weight", ".weight"},
};

static const struct scheme unknown_scheme = {SCHEME_UNKNOWN, "", "_scale_inv", ""};

static uint32_t find_renamed(const struct checkpoint_index *checkpoint_index, struct span name,
                             const char *old, const char *new) {
    if (!span_ends_with(name, old))
        return NO_INDEX;
    struct buffer other = {0};
    buffer_add(&other, name.data, name.size - strlen(old));
    buffer_print(&other, "%s", new);
    uint32_t leaf =
        other.failed ? NO_INDEX : checkpoint_index_find_name(checkpoint_index, buffer_span(&other));
    buffer_free(&other);
    return leaf != NO_INDEX && layout_is_value(&checkpoint_index->layout, leaf) ? NO_INDEX : leaf;
}

static bool suggests_quantization(struct span text) {
    static const char *const words[] = {"scale", "scaling", "zero_point"};
    for (size_t i = 0; text.size && i < COUNT_OF(words); i++)
        if (memmem(text.data, text.size, words[i], strlen(words[i])))
            return true;
    return false;
}

/* Finds a tensor, other than `leaf` and `scale`, that looks like a scale or a zero point: its name
 * continues `start` within one level, and has a word such as "scale". */
static uint32_t find_neighbour(const struct checkpoint_index *checkpoint_index, struct span start,
                               uint32_t leaf, uint32_t scale) {
    size_t low = 0, count = checkpoint_index->layout.leaves.count;
    for (size_t high = count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (span_compare(blobs_get(&checkpoint_index->names, checkpoint_index->by_name[middle]),
                         start) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    bool is_level = !start.size || span_ends_with(start, ".");
    for (size_t at = low; at < MIN(count, low + MOST_NEIGHBOURS); at++) {
        uint32_t other = checkpoint_index->by_name[at];
        struct span name = blobs_get(&checkpoint_index->names, other);
        if (!span_starts_with(name, start))
            break;
        struct span rest = span_from(name, start.size);
        if (other != leaf && other != scale && !layout_is_value(&checkpoint_index->layout, other) &&
            suggests_quantization(rest) && !memchr(rest.data + 1, '.', rest.size - 1) &&
            (is_level || *rest.data == '_' || *rest.data == '.'))
            return other;
    }
    return NO_INDEX;
}

static const struct scheme *fp8_scheme(const struct checkpoint_index *checkpoint_index,
                                       uint32_t leaf, uint32_t *scale) {
    struct span name = blobs_get(&checkpoint_index->names, leaf), level = name;
    const struct scheme *found = NULL;
    for (size_t i = 0; i < COUNT_OF(fp8_schemes); i++) {
        uint32_t other =
            find_renamed(checkpoint_index, name, fp8_schemes[i].data, fp8_schemes[i].scale);
        if (other == NO_INDEX)
            continue;
        *scale = other;
        if (found)
            return &unknown_scheme;
        found = &fp8_schemes[i];
    }
    while (level.size && level.data[level.size - 1] != '.')
        level.size--;
    uint32_t further = find_neighbour(checkpoint_index, name, leaf, *scale);
    if (!found && further == NO_INDEX)
        further = find_neighbour(checkpoint_index, level, leaf, NO_INDEX);
    if (further != NO_INDEX) {
        *scale = further;
        return &unknown_scheme;
    }
    /* A training state may hold plain FP8 numbers. A model's files hardly ever do, and their scales
     * may have any name, so FP8 without a known scale is refused there. */
    bool is_model =
        checkpoint_index->kind == SOURCE_SAFETENSORS || checkpoint_index->kind == SOURCE_TORCH_SAVE;
    return found || !is_model ? found : &unknown_scheme;
}

static const struct scheme *packed_scheme(const struct checkpoint_index *checkpoint_index,
                                          uint32_t leaf, uint32_t *scale) {
    struct span name = blobs_get(&checkpoint_index->names, leaf);
    for (size_t i = 0; i < COUNT_OF(packed_schemes); i++) {
        const struct scheme *scheme = &packed_schemes[i];
        if (!span_ends_with(name, scheme->data))
            continue;
        *scale = find_renamed(checkpoint_index, name, scheme->data, scheme->scale);
        /* Other formats use this name too, with scales of another dtype. */
        bool other = scheme->kind == SCHEME_PACKED && *scale != NO_INDEX &&
                     checkpoint_index->layout.leaves.at[*scale].type != DTYPE_UINT8;
        return other ? NULL : scheme;
    }
    return NULL;
}

const struct scheme *scheme_of(const struct checkpoint_index *checkpoint_index, uint32_t leaf,
                               uint32_t *scale) {
    const struct leaf *stored = &checkpoint_index->layout.leaves.at[leaf];
    *scale = NO_INDEX;
    if (dtype_is_fp8(stored->type))
        return fp8_scheme(checkpoint_index, leaf, scale);
    if (checkpoint_index->kind != SOURCE_SAFETENSORS)
        return NULL;
    if (stored->type == DTYPE_UINT8 && stored->dims >= 2)
        return packed_scheme(checkpoint_index, leaf, scale);
    if (dtype_is_float(stored->type))
        *scale = find_renamed(checkpoint_index, blobs_get(&checkpoint_index->names, leaf),
                              fp8_schemes->data, fp8_schemes->scale);
    return *scale == NO_INDEX ? NULL : fp8_schemes;
}

uint32_t scheme_find_packed(const struct checkpoint_index *checkpoint_index, struct span name) {
    for (size_t i = 0; checkpoint_index->kind == SOURCE_SAFETENSORS && i < COUNT_OF(packed_schemes);
         i++) {
        const struct scheme *scheme = &packed_schemes[i];
        uint32_t leaf = find_renamed(checkpoint_index, name, scheme->scaled, scheme->data), scale;
        if (leaf != NO_INDEX && scheme_of(checkpoint_index, leaf, &scale) == scheme)
            return leaf;
    }
    return NO_INDEX;
}
