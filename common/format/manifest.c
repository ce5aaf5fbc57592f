#include "common/format/manifest.h"

#include <limits.h>
#include <time.h>

#include "common/copy/crc.h"
#include "common/store/store.h"
#include "common/tensor/layout_wire.h"

struct preamble {
    char magic[8];
    uint32_t version, head_size;
};

static const char magic[8] = {'D', 'C', 'P', 'D', 'C', 'K', 'P', 'T'};

enum {
    SECTION_KINDS = PB__SECTION__KIND__VALUES + 1
};

void plan_sections_free(struct plan_sections *sections) {
    buffer_free(&sections->tree);
    buffer_free(&sections->shards);
    buffer_free(&sections->places);
}

void manifest_pack(const struct manifest_parts *parts, struct buffer *out) {
    struct buffer files = {0}, values = {0};
    Pb__Blobs values_message = blobs_to_message(parts->values);
    message_pack(parts->files, &files);
    message_pack(&values_message, &values);
    out->failed |= files.failed || values.failed;

    /* In the order of Section.Kind. */
    const struct buffer *bodies[] = {&parts->sections->tree, &parts->sections->shards,
                                     &parts->sections->places, &files, &values};
    Pb__Section sections[COUNT_OF(bodies)], *listed[COUNT_OF(bodies)];
    for (size_t i = 0; i < COUNT_OF(bodies); i++) {
        pb__section__init(listed[i] = &sections[i]);
        sections[i].kind = (Pb__Section__Kind)(PB__SECTION__KIND__TREE + i);
        sections[i].size = bodies[i]->count;
        sections[i].checksum = checksum_of(buffer_span(bodies[i]));
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    Pb__ManifestHead head = PB__MANIFEST_HEAD__INIT;
    head.id = to_binary(checkpoint_id_span(&parts->id));
    head.world_size = parts->world_size;
    head.block_size = parts->block_size;
    head.created_ms = (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
    head.sections = listed;
    head.n_sections = COUNT_OF(listed);

    struct preamble preamble = {.version = FORMAT_VERSION,
                                .head_size = (uint32_t)pb__manifest_head__get_packed_size(&head)};
    memcpy(preamble.magic, magic, sizeof magic);
    size_t start = out->count;
    buffer_add(out, &preamble, sizeof preamble);
    message_pack(&head, out);
    uint32_t checksum =
        out->failed ? 0 : checksum_of((struct span){out->at + start, out->count - start});
    buffer_add(out, &checksum, sizeof checksum);
    for (size_t i = 0; i < COUNT_OF(bodies); i++)
        buffer_add(out, bodies[i]->at, bodies[i]->count);
    buffer_free(&files);
    buffer_free(&values);
}

static int damaged(struct error *err, const char *how) {
    return error_set(err, -EBADMSG, "it is damaged (%s); use another checkpoint", how);
}

/* Takes the head off `rest`. The caller frees *out even on failure. */
static int read_head(struct span *rest, Pb__ManifestHead **out, struct checkpoint_id *id,
                     struct error *err) {
    struct preamble preamble;
    uint32_t checksum;
    if (rest->size < sizeof preamble + sizeof checksum)
        return damaged(err, "cut short");
    memcpy(&preamble, rest->data, sizeof preamble);
    if (memcmp(preamble.magic, magic, sizeof magic) != 0)
        return damaged(err, "it does not start like a manifest");
    size_t checked = sizeof preamble + preamble.head_size;
    if (checked > MIN(rest->size, MANIFEST_HEAD_MAX) - sizeof checksum)
        return damaged(err, "cut short");
    memcpy(&checksum, rest->data + checked, sizeof checksum);
    if (checksum != checksum_of((struct span){rest->data, checked}))
        return damaged(err, "wrong checksum");
    if (preamble.version != FORMAT_VERSION)
        return error_set(err, -ENOTSUP,
                         "it has format version %u, and this dcpd reads version %d; upgrade dcpd",
                         preamble.version, FORMAT_VERSION);

    Pb__ManifestHead *head = *out =
        message_unpack(&pb__manifest_head__descriptor,
                       (struct span){rest->data + sizeof preamble, preamble.head_size});
    if (!head && errno == ENOMEM)
        return error_memory(err);
    if (!head || !checkpoint_id_read(id, from_binary(head->id)))
        return damaged(err, "malformed head");
    if (head->n_requires)
        return error_set(err, -ENOTSUP, "it needs the feature '%s'; upgrade dcpd",
                         show_text(from_binary(head->requires[0])).text);
    if (head->block_size < 4 * KIB || head->block_size > 4 * MIB ||
        (head->block_size & (head->block_size - 1)))
        return damaged(err, "impossible block size");
    rest->data += checked + sizeof checksum;
    rest->size -= checked + sizeof checksum;
    return 0;
}

int manifest_read_id(struct span start, struct checkpoint_id *id, struct error *err) {
    Pb__ManifestHead *head = NULL;
    int r = read_head(&start, &head, id, err);
    message_free(head);
    return r;
}

/* Fills `messages` and `bodies` by kind. The caller frees the messages even on failure. */
static int read_sections(const Pb__ManifestHead *head, struct span rest, void **messages,
                         struct span *bodies, struct error *err) {
    static const ProtobufCMessageDescriptor *const types[SECTION_KINDS] = {
        [PB__SECTION__KIND__TREE] = &pb__tree__descriptor,
        [PB__SECTION__KIND__SHARDS] = &pb__shards__descriptor,
        [PB__SECTION__KIND__PLACES] = &pb__places__descriptor,
        [PB__SECTION__KIND__FILES] = &pb__files__descriptor,
        [PB__SECTION__KIND__VALUES] = &pb__blobs__descriptor,
    };
    for (size_t i = 0; i < head->n_sections; i++) {
        const Pb__Section *section = head->sections[i];
        if (section->size > rest.size)
            return damaged(err, "cut short");
        struct span body = {rest.data, section->size};
        if (checksum_of(body) != section->checksum)
            return damaged(err, "wrong checksum");
        unsigned kind = (unsigned)section->kind;
        if (kind < SECTION_KINDS && types[kind] && !messages[kind] &&
            !(messages[kind] = message_unpack(types[kind], bodies[kind] = body)) && errno == ENOMEM)
            return error_memory(err);
        rest.data += body.size;
        rest.size -= body.size;
    }
    for (unsigned kind = 0; kind < SECTION_KINDS; kind++)
        if (types[kind] && !messages[kind])
            return damaged(err, "a section is missing or malformed");
    return rest.size ? damaged(err, "bytes after its end") : 0;
}

static struct buffer view_of(struct span body) {
    return (struct buffer){.at = (uint8_t *)body.data, .count = body.size};
}

int manifest_open(struct span file, struct opened_manifest *manifest, struct error *err) {
    *manifest = (struct opened_manifest){0};
    struct manifest_parts *parts = &manifest->parts;
    Pb__ManifestHead *head = NULL;
    struct span bodies[SECTION_KINDS] = {0};
    int r = read_head(&file, &head, &parts->id, err);
    if (r == 0 && (r = read_sections(head, file, manifest->messages, bodies, err)) == 0) {
        manifest->sections = (struct plan_sections){view_of(bodies[PB__SECTION__KIND__TREE]),
                                                    view_of(bodies[PB__SECTION__KIND__SHARDS]),
                                                    view_of(bodies[PB__SECTION__KIND__PLACES])};
        *parts = (struct manifest_parts){parts->id,
                                         head->world_size,
                                         head->block_size,
                                         &manifest->sections,
                                         manifest->messages[PB__SECTION__KIND__FILES],
                                         &manifest->values};
        if (!blobs_view(manifest->messages[PB__SECTION__KIND__VALUES], &manifest->values) ||
            !blobs_view(parts->files->names, &manifest->names))
            r = damaged(err, "malformed values or names");
    }
    message_free(head);
    return r;
}

void manifest_close(struct opened_manifest *manifest) {
    for (unsigned kind = 0; kind < SECTION_KINDS; kind++)
        message_free(manifest->messages[kind]);
}

static int read_files(struct checkpoint_index *checkpoint_index, const Pb__Files *files,
                      struct error *err) {
    struct blobs names;
    size_t count = files->n_sizes, blocks = 0;
    if (!blobs_view(files->names, &names) || blobs_count(&names) != count ||
        files->n_data_offsets != count)
        return damaged(err, "malformed list of files");
    if (!vec_reserve(&checkpoint_index->files, count) ||
        !vec_append(&checkpoint_index->checksums, files->checksums, files->n_checksums))
        return error_memory(err);
    for (size_t i = 0; i < count; i++) {
        struct span name = blobs_get(&names, i);
        uint64_t own_blocks = divide_up(files->sizes[i], checkpoint_index->block_size);
        if (!is_plain_name(name))
            return damaged(err, "it names a file outside its folder");
        if (own_blocks > files->n_checksums - blocks || files->data_offsets[i] > files->sizes[i])
            return damaged(err, "malformed list of files");
        struct stored_file *file = &checkpoint_index->files.at[checkpoint_index->files.count++];
        *file = (struct stored_file){strndup((const char *)name.data, name.size), files->sizes[i],
                                     checkpoint_index->checksums.at + blocks};
        if (!file->name)
            return error_memory(err);
        blocks += own_blocks;
    }
    return 0;
}

static int read_places(struct checkpoint_index *checkpoint_index, const Pb__Places *places,
                       const Pb__Files *files, struct error *err) {
    const struct layout *layout = &checkpoint_index->layout;
    size_t count = layout->shards.count, values = 0;
    if (places->n_files != count || places->n_offsets != count)
        return damaged(err, "malformed list of places");
    if (!vec_reserve(&checkpoint_index->places, count))
        return error_memory(err);
    for (size_t i = 0; i < count; i++) {
        struct place *place = &checkpoint_index->places.at[checkpoint_index->places.count++];
        place->file = places->files[i];
        if (layout_is_value(layout, layout->shards.at[i].leaf))
            place->offset = values++;
        else if (place->file >= files->n_data_offsets ||
                 __builtin_add_overflow(files->data_offsets[place->file], places->offsets[i],
                                        &place->offset))
            return damaged(err, "malformed list of places");
    }
    return 0;
}

static int fill(struct checkpoint_index *checkpoint_index, void **messages, struct error *err) {
    const Pb__Files *files = messages[PB__SECTION__KIND__FILES];
    int r = blobs_from_message(messages[PB__SECTION__KIND__VALUES], &checkpoint_index->values);
    if (r < 0)
        return r == -ENOMEM ? error_memory(err) : damaged(err, "malformed values");
    r = layout_read_tree(&checkpoint_index->layout, messages[PB__SECTION__KIND__TREE], err);
    if (r == 0)
        r = layout_read_shards(&checkpoint_index->layout, messages[PB__SECTION__KIND__SHARDS], err);
    if (r == 0)
        r = read_files(checkpoint_index, files, err);
    if (r == 0)
        r = read_places(checkpoint_index, messages[PB__SECTION__KIND__PLACES], files, err);
    return r;
}

int manifest_unpack(struct span file, struct checkpoint_index **out, struct error *err) {
    struct checkpoint_index *checkpoint_index = checkpoint_index_new();
    if (!checkpoint_index)
        return error_memory(err);
    Pb__ManifestHead *head = NULL;
    void *messages[SECTION_KINDS] = {0};
    struct span bodies[SECTION_KINDS];
    int r = read_head(&file, &head, &checkpoint_index->id, err);
    if (r == 0)
        r = read_sections(head, file, messages, bodies, err);
    if (r == 0) {
        checkpoint_index->version = FORMAT_VERSION;
        checkpoint_index->world_size = head->world_size;
        checkpoint_index->block_size = head->block_size;
        checkpoint_index->created_ms = head->created_ms;
        r = fill(checkpoint_index, messages, err);
    }
    message_free(head);
    for (unsigned kind = 0; kind < SECTION_KINDS; kind++)
        message_free(messages[kind]);
    if (r == 0)
        r = checkpoint_index_finish(checkpoint_index, err);
    if (r < 0)
        checkpoint_index_unref(checkpoint_index);
    else
        *out = checkpoint_index;
    return r;
}
