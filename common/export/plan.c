/* What an export holds: its tensors, their names, and their places in its files. */
#include "common/base/message.h"
#include "common/export/output.h"
#include "common/format/header.h"
#include "common/plan/match.h"
#include "common/source/torch_value.h"

#define DEFAULT_FILE_SIZE ((uint64_t)5000000000)
#define MAX_INDEX 99999
#define WRAPPER_LEVEL "module"
#define AVERAGED_COUNT "n_averaged"

/* A list of names that the caller has given. */
struct given {
    struct blobs view;
    struct intern names;
    vec_u32 numbers; /* the position in `view` of each of `names` */
};

struct namer {
    struct output *output;
    struct span key;
    struct given renames, mapped;
    bool *renamed;           /* for each of the renames, whether it has matched */
    size_t prefix;           /* the length of the prefix that all names lose */
    uint32_t averaged_count; /* the leaf that is an AveragedModel's counter, or NO_INDEX */
    struct buffer dotted, unwrapped, name;
};

static int read_given(struct given *given, const Pb__Blobs *message, size_t step,
                      struct error *err) {
    if (!blobs_view(message, &given->view) || blobs_count(&given->view) % step)
        return error_set(err, -EBADMSG, "an export's list of names is malformed");
    for (uint32_t i = 0; i < blobs_count(&given->view); i += (uint32_t)step) {
        int added = intern_add(&given->names, blobs_get(&given->view, i), NULL);
        if (added < 0 || (added && !vec_push(&given->numbers, i)))
            return error_memory(err);
    }
    return 0;
}

/* Appends the name after applying the longest rename that matches: one for the whole name, for its
 * leading levels, or for the empty prefix. */
static void add_renamed(struct namer *namer, struct span name, struct buffer *out) {
    for (size_t end = name.size + 1; end--;) {
        bool level = end == name.size || end == 0 || name.data[end] == '.';
        uint32_t found =
            level ? intern_find(&namer->renames.names, (struct span){name.data, end}) : NO_INDEX;
        if (found == NO_INDEX)
            continue;
        struct span new = blobs_get(&namer->renames.view, namer->renames.numbers.at[found] + 1);
        namer->renamed[found] = true;
        name = span_from(name, end ? MIN(end + 1, name.size) : 0);
        buffer_add(out, new.data, new.size);
        buffer_add(out, ".", new.size &&name.size);
        break;
    }
    buffer_add(out, name.data, name.size);
}

static bool is_exported(const struct layout *offer, uint32_t leaf) {
    struct span path = layout_path(offer, leaf), rest = path;
    struct key top;
    path_next(&rest, &top);
    return !layout_is_value(offer, leaf) && !path_is_rank_local(path) &&
           !span_equal(top.name, span_of(NOTES_KEY));
}

/* Returns the leaf's name below the key. Leaves the same name without its wrappers in
 * `unwrapped`. */
static struct span own_name(struct namer *namer, uint32_t leaf) {
    buffer_truncate(&namer->dotted, 0);
    buffer_truncate(&namer->unwrapped, 0);
    path_dotted(layout_path(&namer->output->offer, leaf), &namer->dotted);
    struct span own = buffer_span(&namer->dotted);
    if (namer->key.size && own.size > namer->key.size)
        own = span_from(own, namer->key.size + 1);
    name_unwrapped(own, &namer->unwrapped);
    return own;
}

/* Whether all names continue with "module.", the level that DistributedDataParallel and
 * AveragedModel add. AveragedModel has a counter beside that level, whose leaf is stored in
 * *counter. */
static bool all_are_wrapped(struct namer *namer, uint32_t *counter) {
    const struct layout *offer = &namer->output->offer;
    bool any = false;
    for (uint32_t leaf = 0; leaf < offer->leaves.count; leaf++) {
        if (!is_exported(offer, leaf) || leaf == *counter)
            continue;
        own_name(namer, leaf);
        struct span name = buffer_span(&namer->unwrapped);
        name = span_from(name, MIN(namer->prefix, name.size));
        if (*counter == NO_INDEX && span_equal(name, span_of(AVERAGED_COUNT)))
            *counter = leaf;
        else if (name.size > strlen(WRAPPER_LEVEL ".") &&
                 span_starts_with(name, span_of(WRAPPER_LEVEL ".")))
            any = true;
        else
            return false;
    }
    return any;
}

static bool renames_wrapper(const struct namer *namer) {
    for (size_t i = 0; i < namer->renames.numbers.count; i++) {
        struct span old = blobs_get(&namer->renames.names.keys, i);
        if (span_equal(old, span_of(WRAPPER_LEVEL)) || span_equal(old, span_of(AVERAGED_COUNT)) ||
            span_starts_with(old, span_of(WRAPPER_LEVEL ".")))
            return true;
    }
    return false;
}

/* "module" is an ordinary word, so it counts as a wrapper only if all names have it and the caller
 * does not rename it. */
static void find_wrappers(struct namer *namer) {
    namer->averaged_count = NO_INDEX;
    if (namer->output->export->options->keep_wrappers || renames_wrapper(namer))
        return;
    for (uint32_t counter = NO_INDEX; all_are_wrapped(namer, &counter);) {
        namer->prefix += strlen(WRAPPER_LEVEL ".");
        namer->averaged_count = counter;
    }
}

static int add_tensor(struct namer *namer, uint32_t leaf, struct error *err) {
    struct output *output = namer->output;
    const Pb__Export *options = output->export->options;
    const struct leaf *at = &output->offer.leaves.at[leaf];
    if (!dtype_get(at->type)->safetensors || (at->type == DTYPE_FLOAT4_PAIR && !at->dims))
        return error_set(
            err, -ENOTSUP,
            "'%s' is %s, which safetensors cannot hold; choose a key that leaves it out",
            show_name(&output->offer, leaf).text, show_leaf(&output->offer, leaf).text);

    struct span own = own_name(namer, leaf);
    struct span plain = buffer_span(&namer->unwrapped);
    plain = span_from(plain, MIN(namer->prefix, plain.size));
    buffer_truncate(&namer->name, 0);
    add_renamed(namer, options->keep_wrappers ? own : plain, &namer->name);
    struct span name = buffer_span(&namer->name);

    struct output_tensor tensor = {.leaf = leaf};
    int added = intern_add(&output->names, name, &tensor.name);
    if (added < 0 || namer->dotted.failed || namer->unwrapped.failed || namer->name.failed)
        return error_memory(err);
    if (!added || !is_utf8(name) || span_equal(name, span_of("__metadata__")))
        return error_set(err, -EEXIST,
                         "'%s' would be exported as '%s', a name that is taken or not allowed; "
                         "rename it, or choose another key",
                         show_name(&output->offer, leaf).text, show_text(name).text);
    uint32_t mapped = intern_find(&namer->mapped.names, name);
    if (mapped == NO_INDEX)
        mapped = intern_find(&namer->mapped.names, own);
    if (mapped != NO_INDEX)
        tensor.index = options->indexes[namer->mapped.numbers.at[mapped]];
    return vec_push(&output->tensors, tensor) ? 0 : error_memory(err);
}

static int check_mapping(const struct namer *namer, const Pb__Export *options, struct error *err) {
    if (blobs_count(&namer->mapped.view) != options->n_indexes)
        return error_set(err, -EBADMSG, "an export's list of names is malformed");
    for (size_t i = 0; i < options->n_indexes; i++)
        if (options->indexes[i] < 1 || options->indexes[i] > MAX_INDEX)
            return error_set(
                err, -EINVAL, "'%s' is mapped to file %u, but files count from 1 to %d",
                show_text(blobs_get(&namer->mapped.view, i)).text, options->indexes[i], MAX_INDEX);
    return 0;
}

static int name_tensors(struct output *output, struct error *err) {
    const Pb__Export *options = output->export->options;
    struct namer namer = {.output = output, .key = from_binary(options->key)};
    int r = read_given(&namer.renames, options->renames, 2, err);
    if (r == 0 && (r = read_given(&namer.mapped, options->mapped, 1, err)) == 0)
        r = check_mapping(&namer, options, err);
    find_wrappers(&namer);
    if (r == 0 && !(namer.renamed = new_array(namer.renames.numbers.count, sizeof(bool))))
        r = error_memory(err);
    for (uint32_t leaf = 0; r == 0 && leaf < output->offer.leaves.count; leaf++)
        if (is_exported(&output->offer, leaf) && leaf != namer.averaged_count)
            r = add_tensor(&namer, leaf, err);
    if (r == 0 && !output->tensors.count)
        r = error_set(
            err, -ENOKEY,
            "the checkpoint has no tensor to export%s%s%s; `dcpctl inspect` lists its keys",
            namer.key.size ? " under '" : "", show_text(namer.key).text, namer.key.size ? "'" : "");
    for (size_t i = 0; r == 0 && i < namer.renames.numbers.count; i++)
        if (!namer.renamed[i])
            r = error_set(err, -ENOKEY,
                          "there is nothing named '%s' to rename; give names without the key and "
                          "without wrappers, such as '%s'",
                          show_text(blobs_get(&namer.renames.names.keys, i)).text,
                          show_text(buffer_span(&namer.unwrapped)).text);

    struct given *lists[] = {&namer.renames, &namer.mapped};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        intern_free(&lists[i]->names);
        vec_free(&lists[i]->numbers);
    }
    free(namer.renamed);
    buffer_free(&namer.dotted);
    buffer_free(&namer.unwrapped);
    buffer_free(&namer.name);
    return r;
}

/* If there is a mapping, the tensors that it leaves out go to the last file. */
static void choose_files(struct output *output) {
    const Pb__Export *options = output->export->options;
    uint64_t limit = options->max_file_size ? options->max_file_size : DEFAULT_FILE_SIZE, size = 0;
    uint32_t index = 1;
    for (size_t i = 0; i < output->tensors.count; i++)
        index = MAX(index, output->tensors.at[i].index);
    for (size_t i = 0; i < output->tensors.count; i++) {
        struct output_tensor *tensor = &output->tensors.at[i];
        uint64_t bytes = layout_leaf_bytes(&output->offer, tensor->leaf);
        if (!options->n_indexes && size && bytes && size + bytes > limit && index < MAX_INDEX) {
            index++;
            size = 0;
        }
        size += bytes;
        tensor->index = tensor->index ? tensor->index : index;
    }
}

/* safetensors allows no padding, so the widest elements go first to keep all of them aligned. */
static int compare_tensors(const void *left, const void *right, void *offer) {
    const struct output_tensor *a = left, *b = right;
    int wider = COMPARE(layout_element_size(offer, b->leaf), layout_element_size(offer, a->leaf));
    return a->index != b->index ? COMPARE(a->index, b->index)
           : wider              ? wider
                                : COMPARE(a->leaf, b->leaf);
}

static bool add_file(struct output *output, size_t first) {
    struct output_tensor *tensors = output->tensors.at + first;
    if (!vec_push(&output->files, (struct output_file){.index = tensors->index, .first = first}))
        return false;
    struct output_file *file = vec_last(&output->files);
    header_begin(&file->header);
    buffer_print(&file->header, "{\"__metadata__\":{\"format\":\"pt\"}");
    for (; first + file->count < output->tensors.count && tensors[file->count].index == file->index;
         file->count++) {
        struct output_tensor *tensor = &tensors[file->count];
        const struct leaf *leaf = &output->offer.leaves.at[tensor->leaf];
        tensor->offset = file->size;
        header_add_tensor(&file->header, blobs_get(&output->names.keys, tensor->name), leaf->type,
                          leaf->dims, layout_shape(&output->offer, tensor->leaf), tensor->offset);
        file->size += layout_leaf_bytes(&output->offer, tensor->leaf);
    }
    header_end(&file->header);
    for (size_t i = 0; i < file->count; i++)
        tensors[i].offset += file->header.count;
    file->size += file->header.count;
    output->export->total += file->size;
    return !file->header.failed;
}

int output_plan(struct output *output, struct error *err) {
    const Pb__Export *options = output->export->options;
    struct blobs keys = {0};
    vec_u32 stored = {0};
    int r = blobs_add(&keys, from_binary(options->key))
                ? match_offer(output->checkpoint_index, options->key.len ? &keys : NULL,
                              options->dtype, &output->offer, &stored, err)
                : error_memory(err);
    for (size_t i = 0; r == 0 && i < stored.count; i++)
        r = torch_check_leaf(output->checkpoint_index, stored.at[i], true, err);
    blobs_free(&keys);
    vec_free(&stored);
    if (r < 0 || (r = name_tensors(output, err)) < 0)
        return r;
    choose_files(output);
    qsort_r(output->tensors.at, output->tensors.count, sizeof *output->tensors.at, compare_tensors,
            &output->offer);
    for (size_t first = 0; first < output->tensors.count; first += vec_last(&output->files)->count)
        if (!add_file(output, first))
            return error_memory(err);
    return 0;
}

void output_free(struct output *output) {
    layout_free(&output->offer);
    intern_free(&output->names);
    vec_free(&output->tensors);
    for (size_t i = 0; i < output->files.count; i++)
        buffer_free(&output->files.at[i].header);
    vec_free(&output->files);
    vec_free(&output->extras);
    buffer_free(&output->config);
    intern_free(&output->untagged);
}
