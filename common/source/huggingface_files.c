#include "common/source/huggingface_files.h"

#include <limits.h>
#include <stdio.h>

#include "common/format/manifest.h"
#include "common/source/huggingface.h"
#include "common/source/native.h"
#include "common/source/torch_dcp.h"

/* A folder's names, sorted. */
struct listing {
    struct blobs bytes;
    VEC(const char *) names;
};

static int compare_names(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static int list(struct listing *listing, struct store *store, struct error *err) {
    int r = store_list(store, &listing->bytes);
    if (r < 0)
        return error_system(err, r, "listing %s", store->path);
    if (!vec_reserve(&listing->names, blobs_count(&listing->bytes)))
        return error_memory(err);
    for (size_t i = 0; i < blobs_count(&listing->bytes); i++)
        listing->names.at[listing->names.count++] = listed_name(&listing->bytes, i);
    qsort(listing->names.at, listing->names.count, sizeof *listing->names.at, compare_names);
    return 0;
}

static bool has(const struct listing *listing, const char *name) {
    return listing->names.count && bsearch(&name, listing->names.at, listing->names.count,
                                           sizeof *listing->names.at, compare_names);
}

/* Hidden files, such as the "._" ones of macOS, are no part of a checkpoint. */
static bool is_a(const char *name, const char *ending) {
    return *name != '.' && span_ends_with(span_of(name), ending);
}

static int add(struct hf_files *files, const char *name, struct error *err) {
    struct span with_nul = {(const uint8_t *)name, strlen(name) + 1};
    return intern_add(&files->names, with_nul, NULL) < 0 ? error_memory(err) : 0;
}

static int check_listed(const struct listing *listing, const char *tensor, const json_t *file,
                        struct error *err) {
    struct span name = {(const uint8_t *)json_string_value(file), json_string_length(file)};
    if (!is_plain_name(name))
        return error_set(err, -EBADMSG, "it does not put '%s' in a file of its own folder",
                         show_text(span_of(tensor)).text);
    if (!has(listing, json_string_value(file)))
        return error_set(err, -ENODATA,
                         "it puts '%s' in %s, which is missing; download or copy that file",
                         show_text(span_of(tensor)).text, show_text(name).text);
    return 0;
}

static int follow_index(struct hf_files *files, struct store *store, const struct listing *listing,
                        const char *index, struct error *err) {
    json_t *document, *file;
    int r = json_read_file(store, index, &document, err);
    if (r < 0)
        return r;
    files->weight_map = json_incref(json_object_get(document, "weight_map"));
    json_decref(document);
    if (!(files->index_name = strdup(index)))
        return error_memory(err);
    if (!json_is_object(files->weight_map))
        r = error_set(err, -EBADMSG, "it has no weight_map; restore the file");
    const char *tensor;
    json_object_foreach(files->weight_map, tensor, file) {
        if ((r = check_listed(listing, tensor, file, err)) < 0 ||
            (r = add(files, json_string_value(file), err)) < 0)
            break;
    }
    return r < 0 ? source_prefix_error(store, index, err) : 0;
}

bool hf_is_rank_file(const char *name) {
    return span_starts_with(span_of(name), span_of("shard-"));
}

/* Without an index, only names like "model-00002-of-00003.safetensors" tell what is missing. */
static int check_series(struct store *store, const struct listing *listing, const char *name,
                        struct error *err) {
    enum {
        DIGITS = 5
    };
    size_t length = strlen(name), tail = strlen("00002-of-00003.safetensors");
    /* PyTorch's ranks write only the files that they have tensors for. */
    if (length < tail || hf_is_rank_file(name) ||
        !text_matches(name + length - tail, "#-of-#.safetensors") ||
        name[length - tail + DIGITS] != '-')
        return 0;
    const char *rest = name + length - tail + DIGITS;
    unsigned long count = strtoul(rest + strlen("-of-"), NULL, 10);
    unsigned long own = strtoul(name + length - tail, NULL, 10);
    /* Some series count from 0, and end at the count or before it. */
    unsigned long neighbours[] = {own > 1 ? own - 1 : own, own + 1 < count ? own + 1 : own, 0,
                                  count};
    bool present[COUNT_OF(neighbours)];
    char other[NAME_MAX + 1];
    for (size_t i = 0; i < COUNT_OF(neighbours); i++) {
        snprintf(other, sizeof other, "%.*s%05lu%s", (int)(length - tail), name, neighbours[i],
                 rest);
        present[i] = has(listing, other);
        if (!present[i] && (i < 2 || (i == 3 && !present[2])))
            return error_set(err, -ENODATA, "%s has %s but lacks %s; download or copy that file",
                             store->path, show_text(span_of(name)).text,
                             show_text(span_of(other)).text);
    }
    return 0;
}

static int explain_absence(struct store *store, const struct listing *listing, struct error *err) {
    const char *why = ", no " TORCH_DCP_METADATA ", no safetensors file and no pytorch_model.bin";
    for (size_t i = 0; i < listing->names.count; i++) {
        const char *name = listing->names.at[i];
        if (is_a(name, ".distcp") || native_owns(store, name)) {
            why = ", only files of a save that did not finish; use an earlier checkpoint";
            break;
        }
    }
    return error_set(err, -ENOENT, "there is no checkpoint in %s: it has no " MANIFEST_NAME "%s",
                     store->path, why);
}

/* Tries the names that transformers and diffusers look for when there are no safetensors. */
static int take_pickles(struct hf_files *files, struct store *store, const struct listing *listing,
                        struct error *err) {
    static const char *const names[] = {"pytorch_model.bin", "pytorch_model.bin.index.json",
                                        DIFFUSERS_STEM ".bin.index.json", DIFFUSERS_STEM ".bin"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (has(listing, names[i]))
            return is_a(names[i], ".json") ? follow_index(files, store, listing, names[i], err)
                                           : add(files, names[i], err);
    return explain_absence(store, listing, err);
}

static int take_all(struct hf_files *files, struct store *store, const struct listing *listing,
                    struct error *err) {
    int r = 0;
    for (size_t i = 0; r == 0 && i < listing->names.count; i++) {
        const char *name = listing->names.at[i];
        if (!is_a(name, ".safetensors"))
            continue;
        if (native_owns(store, name))
            return explain_absence(store, listing, err);
        if ((r = check_series(store, listing, name, err)) == 0)
            r = add(files, name, err);
    }
    return r == 0 && !hf_file_count(files) ? take_pickles(files, store, listing, err) : r;
}

static int ambiguous(struct store *store, const char *one, const char *other, struct error *err) {
    return error_set(err, -EEXIST, "%s holds both %s and %s; give the path of the one to load",
                     store->path, show_text(span_of(one)).text, show_text(span_of(other)).text);
}

static int choose_in_folder(struct hf_files *files, struct store *store,
                            const struct listing *listing, struct error *err) {
    const char *index = has(listing, HF_INDEX) ? HF_INDEX : NULL;
    bool usual = index, single = has(listing, HF_SINGLE);
    for (size_t i = 0; !usual && !single && i < listing->names.count; i++) {
        if (!is_a(listing->names.at[i], ".safetensors.index.json"))
            continue;
        if (index)
            return ambiguous(store, index, listing->names.at[i], err);
        index = listing->names.at[i];
    }
    /* Variants in other dtypes may lie beside diffusers' main file, and are ignored. */
    if (!index && !single && has(listing, DIFFUSERS_STEM ".safetensors"))
        return add(files, DIFFUSERS_STEM ".safetensors", err);
    if (!index)
        return take_all(files, store, listing, err);

    int r = follow_index(files, store, listing, index, err);
    struct span single_name = {(const uint8_t *)HF_SINGLE, sizeof HF_SINGLE};
    if (!single || intern_find(&files->names, single_name) != NO_INDEX)
        return r;
    if (r != -ENODATA || hf_file_count(files))
        return r < 0 ? r : ambiguous(store, index, HF_SINGLE, err);
    /* transformers leaves the index behind when it replaces several files by one. */
    hf_files_free(files);
    return add(files, HF_SINGLE, err);
}

int hf_files_choose(struct hf_files *files, struct store *store, const char *file,
                    struct error *err) {
    if (file && !span_ends_with(span_of(file), ".json")) {
        if (!native_has_mark(store, file))
            return add(files, file, err);
        error_format(err, -EINVAL, 0, "it is one rank's part of a checkpoint; give the folder");
        return source_prefix_error(store, file, err);
    }
    struct listing listing = {0};
    int r = list(&listing, store, err);
    if (r == 0)
        r = file ? follow_index(files, store, &listing, file, err)
                 : choose_in_folder(files, store, &listing, err);
    blobs_free(&listing.bytes);
    vec_free(&listing.names);
    return r;
}

void hf_files_free(struct hf_files *files) {
    intern_free(&files->names);
    free(files->index_name);
    json_decref(files->weight_map);
    *files = (struct hf_files){0};
}
