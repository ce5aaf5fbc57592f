/* Checks an export against the model's config, and adjusts the config, so that a library opens
 * exactly the weights that were saved. */
#include "common/export/config.h"
#include "common/export/output.h"
#include "common/plan/scheme.h"
#include "common/source/huggingface.h"
#include "common/source/json.h"
#include "common/source/source.h"

#define ADAPTER_CONFIG "adapter_config.json"

static struct span name_of(const struct output *output, size_t tensor) {
    return blobs_get(&output->names.keys, output->tensors.at[tensor].name);
}

static const struct leaf *leaf_of(const struct output *output, size_t tensor) {
    return &output->offer.leaves.at[output->tensors.at[tensor].leaf];
}

/* Returns the dtype of most of the unquantized weights, or NULL. */
static const char *main_dtype(const struct output *output) {
    uint64_t counts[DTYPE_FLOAT64 + 1] = {0};
    unsigned most = 0;
    for (size_t i = 0; i < output->tensors.count; i++) {
        const struct leaf *leaf = leaf_of(output, i);
        struct span name = name_of(output, i);
        if (leaf->type < DTYPE_FLOAT16 || leaf->type > DTYPE_FLOAT64 ||
            span_ends_with(name, "_scale_inv") || span_ends_with(name, "_scale"))
            continue;
        counts[leaf->type] +=
            volume_of(layout_shape(&output->offer, output->tensors.at[i].leaf), leaf->dims);
        most = counts[leaf->type] > counts[most] ? leaf->type : most;
    }
    return most ? dtype_get(most)->name : NULL;
}

/* Quantized weights are matrices of FP8, or of integers that hold several numbers each. */
static bool has_quantized(const struct output *output) {
    static const char *const packed[] = {"uint8", "int8", "int16", "int32"};
    for (size_t i = 0; i < output->tensors.count; i++) {
        const struct leaf *leaf = leaf_of(output, i);
        struct span name = name_of(output, i);
        /* bitsandbytes may store its bytes under a floating-point dtype. */
        bool found = dtype_is_fp8(leaf->type) || leaf->type == DTYPE_FLOAT4_PAIR ||
                     span_ends_with(name, ".absmax");
        for (size_t n = 0; leaf->dims > 1 && n < COUNT_OF(packed); n++)
            found |= leaf->type == dtype_by_name(packed[n]);
        if (found)
            return true;
    }
    return false;
}

/* A library that the config does not tell about scales would take the stored numbers for the
 * weights. */
static int check_no_scales(const struct output *output, struct error *err) {
    for (size_t i = 0; i < output->tensors.count; i++) {
        struct span path = layout_path(&output->offer, output->tensors.at[i].leaf);
        uint32_t stored = checkpoint_index_find(output->checkpoint_index, path), scale;
        if (stored != NO_INDEX && dtype_get(leaf_of(output, i)->type)->size == 1 &&
            scheme_of(output->checkpoint_index, stored, &scale) && scale != NO_INDEX)
            return error_set(err, -EINVAL,
                             "'%s' is quantized, but the model's " HF_CONFIG " has no "
                             "quantization_config; give a dtype, or copy from a quantized model",
                             show_text(name_of(output, i)).text);
    }
    return 0;
}

static int check_no_adapter(const struct output *output, struct error *err) {
    for (size_t i = 0; i < output->tensors.count; i++) {
        struct span name = name_of(output, i);
        if (span_ends_with(name, ".base_layer.weight"))
            return error_set(err, -EINVAL,
                             "'%s' is of a PEFT model, which the base model's " HF_CONFIG
                             " does not describe; save the result of merge_and_unload(), and "
                             "export that, or give dcpd.export() the model as `adapter`",
                             show_text(name).text);
    }
    return 0;
}

static size_t count_known(const struct output *output, const struct checkpoint_index *base,
                          size_t skip) {
    size_t count = 0;
    for (size_t i = 0; i < output->tensors.count; i++)
        count += checkpoint_index_find_name(base, span_from(name_of(output, i), skip)) != NO_INDEX;
    return count;
}

static bool all_start_with(const struct output *output, struct span levels) {
    for (size_t i = 0; i < output->tensors.count; i++)
        if (!span_starts_with(name_of(output, i), levels))
            return false;
    return true;
}

/* Fails if all names have a prefix that the weights of the config's own model lack, because a
 * library would then leave every weight random. transformers does drop the one level that its own
 * names start with, so that level is allowed. */
static int check_levels(const struct output *output, const struct checkpoint_index *base,
                        struct error *err) {
    struct span first = name_of(output, 0);
    vec_u32 below = {0};
    int r = 0;
    for (size_t end = count_known(output, base, 0) ? first.size : 0; r == 0 && end < first.size;
         end++) {
        struct span levels = {first.data, end};
        if (first.data[end] != '.')
            continue;
        if (!all_start_with(output, (struct span){first.data, end + 1}))
            break;
        if (!count_known(output, base, end + 1))
            continue;
        if (checkpoint_index_select(base, levels, &below) && below.count)
            break;
        r = error_set(err, -EINVAL,
                      "all names start with '%s.', which those of the model that the config is "
                      "from do not; add that to the key, or rename it to nothing",
                      show_text(levels).text);
    }
    vec_free(&below);
    return r;
}

static int check_names(const struct output *output, struct store *config_folder,
                       struct error *err) {
    struct checkpoint_index *base = NULL;
    struct error no_weights;
    int r = check_no_adapter(output, err);
    if (r == 0 && config_folder == output->export->copy_from &&
        source_open(config_folder, NULL, &base, &no_weights) == 0) {
        r = check_levels(output, base, err);
        checkpoint_index_unref(base);
    }
    return r;
}

static bool names_quantization(const json_t *config) {
    return json_is_object(json_object_get(config, "quantization_config")) ||
           json_is_object(
               json_object_get(json_object_get(config, "text_config"), "quantization_config"));
}

static int adopt_config(struct output *output, struct store *config_folder, struct error *err) {
    json_t *config = NULL;
    struct buffer text = {0};
    struct config_changes changes = {main_dtype(output), !has_quantized(output)};
    int r = json_read_file(config_folder, HF_CONFIG, &config, err);
    if (r == 0)
        r = source_read(config_folder, HF_CONFIG, GIB, &text, NULL, err);
    struct span json = buffer_span(&text);
    if (r == 0 && text_require_utf8(&json, err) < 0)
        r = source_prefix_error(config_folder, HF_CONFIG, err);
    if (r == 0)
        r = check_names(output, config_folder, err);
    if (r == 0 && !names_quantization(config))
        r = check_no_scales(output, err);
    if (r == 0) {
        output->for_diffusers = json_object_get(config, "_diffusers_version");
        config_rewrite(json, &changes, &output->config);
        r = text.failed || output->config.failed ? error_memory(err) : 0;
    }
    if (r == 0 && config_folder == output->export->out &&
        span_equal(json, buffer_span(&output->config)))
        buffer_truncate(&output->config, 0);
    json_decref(config);
    buffer_free(&text);
    return r;
}

int output_fit_model(struct output *output, struct error *err) {
    struct store *out = output->export->out, *from = output->export->copy_from;
    struct blobs there = {0}, copied = {0};
    int r = list_folder(out, &there, err);
    if (r == 0 && from)
        r = list_folder(from, &copied, err);
    struct store *config_folder = listing_has(&copied, HF_CONFIG)  ? from
                                  : listing_has(&there, HF_CONFIG) ? out
                                                                   : NULL;
    if (r == 0 && config_folder &&
        (listing_has(&there, ADAPTER_CONFIG) || listing_has(&copied, ADAPTER_CONFIG)))
        r = error_set(err, -EEXIST,
                      "%s has an " ADAPTER_CONFIG ", so transformers would open that adapter and "
                      "not the export; move it away, or give another folder",
                      (from && listing_has(&copied, ADAPTER_CONFIG) ? from : out)->path);
    output->for_diffusers = listing_has(&there, DIFFUSERS_STEM ".safetensors") ||
                            listing_has(&there, DIFFUSERS_STEM ".safetensors.index.json");
    if (r == 0 && config_folder)
        r = adopt_config(output, config_folder, err);
    blobs_free(&there);
    blobs_free(&copied);
    return r;
}
