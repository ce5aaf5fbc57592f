#include <inttypes.h>
#include <stdio.h>

#include "client/dcpctl/commands.h"
#include "client/dcpctl/output.h"
#include "common/repo/open.h"
#include "common/repo/root.h"

struct entry {
    int64_t step;
    const char *state;
    struct checkpoint_index *checkpoint_index; /* NULL unless the step is committed */
    struct error fault;
    json_t *pins;
};

/* `taken` has the pins of later steps. This step's marks of those pins are only leftovers. */
static void read_marks(struct store *folder, struct stored_step step, struct intern *taken,
                       struct entry *entry) {
    struct blobs names = {0};
    struct step_marks marks = {0};
    if (store_list(folder, &names) == 0)
        step_marks_read(&marks, step, &names, taken);
    for (size_t i = 0; i < blobs_count(&marks.pins); i++)
        json_array_append_new(entry->pins, json_text(blobs_get(&marks.pins, i)));
    entry->state = marks.damaged ? "damaged" : "committed";
    blobs_free(&marks.pins);
    blobs_free(&names);
}

static struct entry look_at(struct store *root, struct stored_step step, struct intern *pins) {
    struct entry entry = {step.step, "unfinished", .pins = json_array()};
    struct store *folder = NULL;
    if (step.kind == STEP_ABSENT)
        return entry;
    entry.state = "unreadable";
    if (root_open_step(root, step.step, 0, &folder, &entry.fault) == 0 &&
        checkpoint_open(folder, NULL, &entry.checkpoint_index, &entry.fault) == 0) {
        entry.fault.code = 0;
        read_marks(folder, step, pins, &entry);
    }
    store_unref(folder);
    return entry;
}

static uint64_t bytes_of(const struct checkpoint_index *checkpoint_index) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < checkpoint_index->files.count; i++)
        bytes += checkpoint_index->files.at[i].size;
    return bytes;
}

static json_t *entry_json(struct store *root, const struct entry *entry) {
    const struct checkpoint_index *checkpoint_index = entry->checkpoint_index;
    struct buffer path = {0};
    buffer_print(&path, "%s/%s", root->path, step_name(entry->step).text);
    json_t *object = json_pack(
        "{sI so ss ss? so so so sO so}", "step", (json_int_t)entry->step, "path",
        json_text(buffer_span(&path)), "state", entry->state, "format",
        checkpoint_index ? source_name(checkpoint_index->kind) : NULL, "created",
        checkpoint_index && checkpoint_index->created_ms
            ? json_string(show_date(checkpoint_index->created_ms).text)
            : json_null(),
        "bytes",
        checkpoint_index ? json_integer((json_int_t)bytes_of(checkpoint_index)) : json_null(),
        "world_size",
        checkpoint_index && checkpoint_index->world_size
            ? json_integer(checkpoint_index->world_size)
            : json_null(),
        "pins", entry->pins, "error",
        entry->fault.code ? json_text(span_of(entry->fault.message)) : json_null());
    buffer_free(&path);
    return object;
}

static const char *text_or_dash(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "-";
}

static void add_pins(struct table *table, const json_t *pins) {
    struct buffer text = {0};
    for (size_t i = 0; i < json_array_size(pins); i++)
        buffer_print(&text, "%s%s", i ? ", " : "", json_string_value(json_array_get(pins, i)));
    table_text(table, text.count ? buffer_span(&text) : span_of("-"));
    buffer_free(&text);
}

static void print_steps(const json_t *steps) {
    struct table table = TABLE("STEP", "STATE", "SAVED", "SIZE", "RANKS", "FORMAT", "PINS");
    size_t count = json_array_size(steps);
    for (size_t i = 0; i < count; i++) {
        const json_t *step = json_array_get(steps, i), *bytes = json_object_get(step, "bytes");
        json_int_t ranks = json_integer_value(json_object_get(step, "world_size"));
        table_cell(&table, "%lld", json_integer_value(json_object_get(step, "step")));
        table_cell(&table, "%s", text_or_dash(step, "state"));
        table_cell(&table, "%s", text_or_dash(step, "created"));
        table_cell(&table, "%s",
                   json_is_null(bytes) ? "-" : show_size((uint64_t)json_integer_value(bytes)).text);
        table_number(&table, ranks ? ranks : -1);
        table_cell(&table, "%s", text_or_dash(step, "format"));
        add_pins(&table, json_object_get(step, "pins"));
    }
    table_print(&table);
    for (size_t i = 0; i < count; i++) {
        const char *fault = json_string_value(json_object_get(json_array_get(steps, i), "error"));
        if (fault)
            print_escaped("\n", span_of(fault));
    }
}

int command_list(const struct arguments *arguments, struct store *root, struct error *err) {
    vec_steps stored = {0};
    struct intern taken = {0};
    json_t *steps = json_array();
    int r = root_scan(root, &stored, err);
    for (size_t i = stored.count; r == 0 && i--;) {
        struct entry entry = look_at(root, stored.at[i], &taken);
        if (json_array_insert_new(steps, 0, entry_json(root, &entry)) < 0)
            r = error_memory(err);
        checkpoint_index_unref(entry.checkpoint_index);
        json_decref(entry.pins);
    }
    if (r == 0 && arguments->json)
        r = json_print(json_pack("{so sO}", "root", json_text(span_of(root->path)), "steps", steps),
                       err);
    else if (r == 0 && stored.count)
        print_steps(steps);
    else if (r == 0)
        printf("%s has no step-N folder; for one checkpoint, use `dcpctl inspect`\n", root->path);
    json_decref(steps);
    intern_free(&taken);
    vec_free(&stored);
    return r;
}
