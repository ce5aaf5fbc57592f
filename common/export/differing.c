/* Refuses to export a tensor that the ranks held with different contents, since an export has room
 * for only one version. */
#include <jansson.h>
#include <zlib.h>

#include "common/export/output.h"
#include "common/tensor/value.h"

#define NOTE_MAX GIB

/* Decompresses and parses a note of the Python package. Returns NULL if the note is malformed. */
static json_t *unpack(struct span packed) {
    json_t *note = NULL;
    int status = Z_BUF_ERROR;
    for (uLongf room = 64 * KIB; status == Z_BUF_ERROR && room <= NOTE_MAX; room *= 4) {
        uLongf size = room;
        char *text = malloc(room);
        status = text ? uncompress((Bytef *)text, &size, packed.data, packed.size) : Z_MEM_ERROR;
        if (status == Z_OK)
            note = json_loadb(text, size, 0, NULL);
        free(text);
    }
    return note;
}

static bool add_names(const json_t *list, struct intern *names) {
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        const char *name = json_string_value(json_array_get(list, i));
        ok = !name || intern_add(names, span_of(name), NULL) >= 0;
    }
    return ok;
}

/* Adds the names of modules' buffers and of DTensors. These may differ, because a load takes the
 * lowest rank's too. Each rank may have a note of its own. */
static bool add_exempt(const struct checkpoint_index *checkpoint_index, const vec_u32 *notes,
                       struct intern *names) {
    bool ok = true;
    for (size_t i = 0; ok && i < notes->count; i++) {
        uint32_t leaf = notes->at[i];
        if (!layout_is_value(&checkpoint_index->layout, leaf) ||
            !span_ends_with(blobs_get(&checkpoint_index->names, leaf), NOTES_KEY ".tensors"))
            continue;
        struct span value = checkpoint_index_value(checkpoint_index, leaf);
        struct value_item item;
        json_t *note =
            value_next(&value, &item) && item.tag == VALUE_BYTES ? unpack(item.bytes) : NULL;
        const json_t *shardings = json_object_get(note, "shardings");
        ok = add_names(json_object_get(note, "buffers"), names);
        for (size_t n = 0; ok && n < json_array_size(shardings); n++)
            ok = add_names(json_array_get(json_array_get(shardings, n), 1), names);
        json_decref(note);
    }
    return ok;
}

int output_check_ranks_agree(const struct output *output, struct error *err) {
    const struct checkpoint_index *checkpoint_index = output->checkpoint_index;
    vec_u32 marks = {0}, notes = {0};
    struct intern exempt = {0}, differing = {0};
    bool ok =
        checkpoint_index_select(checkpoint_index, span_of(NOTES_KEY ".differing"), &marks) &&
        (!marks.count || (checkpoint_index_select(checkpoint_index, span_of(NOTES_KEY), &notes) &&
                          add_exempt(checkpoint_index, &notes, &exempt)));
    for (size_t i = 0; ok && i < marks.count; i++) {
        /* The marked leaf's path follows NOTES_KEY, "differing" and a rank. */
        struct span path = layout_path(&checkpoint_index->layout, marks.at[i]);
        struct key key;
        for (int skipped = 0; skipped < 3; skipped++)
            path_next(&path, &key);
        uint32_t leaf = intern_find(&checkpoint_index->layout.paths, path);
        if (leaf != NO_INDEX &&
            intern_find(&exempt, blobs_get(&checkpoint_index->names, leaf)) == NO_INDEX)
            ok = intern_add(&differing, path, NULL) >= 0;
    }
    int r = ok ? 0 : error_memory(err);
    for (size_t i = 0; r == 0 && marks.count && i < output->tensors.count; i++) {
        struct span path = layout_path(&output->offer, output->tensors.at[i].leaf);
        if (intern_find(&differing, path) != NO_INDEX)
            r = error_set(err, -ERANGE,
                          "'%s' differed between the ranks, and an export has room for one; choose "
                          "a key that leaves it out, or save it as a DTensor or in a RankLocal",
                          show_path(path).text);
    }
    vec_free(&marks);
    vec_free(&notes);
    intern_free(&exempt);
    intern_free(&differing);
    return r;
}
