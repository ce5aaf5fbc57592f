#include "common/source/torch_file.h"

#include "common/source/zip.h"
#include "common/tensor/dtype.h"

#define LEGACY_MAGIC "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
#define LEGACY_PICKLES_MAX GIB
#define STORAGE_FOLDER "data/"

static uint64_t field(const uint8_t *bytes, size_t size) {
    uint64_t number = 0;
    memcpy(&number, bytes, size);
    return number;
}

static int damaged(struct error *err, const char *how) {
    return error_set(err, -EBADMSG, "its archive is damaged (%s); use another checkpoint", how);
}

int torch_file_read(const struct torch_file *file, struct record range, struct buffer *out,
                    struct error *err) {
    if (range.offset > file->size || range.size > file->size - range.offset)
        return damaged(err, "a record lies outside it");
    uint8_t *data = buffer_extend(out, range.size);
    int r =
        data ? object_read(file->object, data, range.size, file->start + range.offset) : -ENOMEM;
    return r < 0 ? error_system(err, r, "reading it") : 0;
}

static int read_directory(const struct torch_file *file, struct buffer *directory,
                          struct error *err) {
    enum {
        TAIL = ZIP_END64_SIZE + ZIP_LOCATOR_SIZE + ZIP_END_SIZE
    };
    struct buffer tail = {0};
    int r = torch_file_read(file, (struct record){file->size - TAIL, TAIL}, &tail, err);
    if (r == 0 && memcmp(tail.at + TAIL - ZIP_END_SIZE, "PK\5\6", 4) != 0)
        r = damaged(err, "it is no zip");
    if (r == 0) {
        const uint8_t *end = tail.at + TAIL - ZIP_END_SIZE;
        struct record range = {field(end + ZIP_END_DIRECTORY, 4),
                               field(end + ZIP_END_DIRECTORY_SIZE, 4)};
        if (memcmp(tail.at, "PK\6\6", 4) == 0)
            range = (struct record){field(tail.at + ZIP_END64_DIRECTORY, 8),
                                    field(tail.at + ZIP_END64_DIRECTORY_SIZE, 8)};
        r = torch_file_read(file, range, directory, err);
    }
    buffer_free(&tail);
    return r;
}

/* Numbers that do not fit in 32 bits follow each other in the extra field of kind 1. */
static void widen_fields(struct span extra, uint64_t *numbers, size_t count) {
    while (extra.size >= 4 && field(extra.data, 2) != 1)
        extra = span_from(extra, MIN(4 + field(extra.data + 2, 2), extra.size));
    for (size_t i = 0, at = 4; i < count && at + 8 <= extra.size; i++) {
        if (numbers[i] == UINT32_MAX) {
            numbers[i] = field(extra.data + at, 8);
            at += 8;
        }
    }
}

static struct span storage_name(struct buffer *name, struct span key) {
    buffer_truncate(name, 0);
    buffer_print(name, STORAGE_FOLDER);
    buffer_add(name, key.data, key.size);
    return buffer_span(name);
}

static int add_record(struct torch_file *file, struct span name, struct record record,
                      struct error *err) {
    int added = intern_add(&file->names, name, NULL);
    return added < 0 || (added && !vec_push(&file->records, record)) ? error_memory(err) : 0;
}

static int add_entries(struct torch_file *file, struct span rest, struct error *err) {
    int r = 0;
    while (r == 0 && rest.size) {
        if (rest.size < ZIP_ENTRY_SIZE)
            return damaged(err, "malformed directory");
        const uint8_t *entry = rest.data, *lengths = entry + ZIP_ENTRY_LENGTHS;
        size_t name_size = field(lengths, 2), extra_size = field(lengths + 2, 2);
        size_t size = ZIP_ENTRY_SIZE + name_size + extra_size + field(lengths + 4, 2);
        if (size > rest.size)
            return damaged(err, "malformed directory");
        rest = span_from(rest, size);
        struct span full = {entry + ZIP_ENTRY_SIZE, name_size};
        const uint8_t *slash = memchr(full.data, '/', full.size);
        uint64_t numbers[] = {field(entry + ZIP_ENTRY_UNPACKED, 4),
                              field(entry + ZIP_ENTRY_PACKED, 4),
                              field(entry + ZIP_ENTRY_LOCAL, 4)};
        widen_fields((struct span){full.data + full.size, extra_size}, numbers, COUNT_OF(numbers));
        if (field(entry + ZIP_ENTRY_METHOD, 2) != 0)
            return error_set(err, -EBADMSG,
                             "its archive has compressed records, which torch.save() does not "
                             "write; load it with PyTorch, and save its state_dict()");
        if (slash)
            r = add_record(file, span_from(full, (size_t)(slash + 1 - full.data)),
                           (struct record){numbers[2], numbers[0]}, err);
    }
    return r;
}

/* Moves a record of a zip past its header. */
static int skip_header(const struct torch_file *file, struct record *record, struct error *err) {
    struct buffer local = {0};
    int r = torch_file_read(file, (struct record){record->offset, ZIP_LOCAL_SIZE}, &local, err);
    if (r == 0 && local.at) {
        record->offset += ZIP_LOCAL_SIZE + field(local.at + ZIP_LOCAL_LENGTHS, 2) +
                          field(local.at + ZIP_LOCAL_LENGTHS + 2, 2);
        if (memcmp(local.at, "PK\3\4", 4) != 0 || record->offset > file->size ||
            record->size > file->size - record->offset)
            r = damaged(err, "a record is not where it is listed");
    }
    buffer_free(&local);
    return r;
}

/* Returns 1 if the record is there. */
static int find_record(const struct torch_file *file, struct span name, struct record *record,
                       struct error *err) {
    uint32_t number = intern_find(&file->names, name);
    if (number == NO_INDEX)
        return 0;
    *record = file->records.at[number];
    return file->is_legacy || skip_header(file, record, err) == 0 ? 1 : error_code(err);
}

static int open_zip(struct torch_file *file, struct error *err) {
    struct buffer directory = {0};
    struct record record;
    int r = read_directory(file, &directory, err);
    if (r == 0)
        r = add_entries(file, buffer_span(&directory), err);
    buffer_free(&directory);
    if (r < 0 || (r = find_record(file, span_of("byteorder"), &record, err)) < 0)
        return r;
    if (r && record.size != strlen("little"))
        return error_set(err, -ENOTSUP, "it is big-endian; load it with PyTorch, and save again");
    if ((r = find_record(file, span_of("data.pkl"), &record, err)) <= 0)
        return r < 0 ? r : damaged(err, "it has no data.pkl");
    r = torch_file_read(file, record, &file->pickled, err);
    return r < 0 ? r : pickle_parse(&file->pickle, buffer_span(&file->pickled), err);
}

/* The old format is five pickles: a magic number, a version, facts about the machine, the object
 * and the keys of its storages. Gives the last pickle in `keys`, and the offset after it in
 * `end`. */
static int parse_legacy(struct torch_file *file, struct pickle *keys, uint64_t *end,
                        struct error *err) {
    int r = 0;
    *end = 0;
    for (int i = 0; r == 0 && i < 5; i++) {
        struct pickle *pickle = i == 3 ? &file->pickle : keys;
        pickle_free(pickle);
        r = pickle_parse(pickle, span_from(buffer_span(&file->pickled), *end), err);
        *end += pickle->size;
    }
    return r;
}

/* Each storage is preceded by its count of elements. The size of an element is known only from the
 * storage's id in the pickle. */
static int add_legacy_storages(struct torch_file *file, const struct pickle *keys, uint64_t offset,
                               struct error *err) {
    const struct pickle *pickle = &file->pickle;
    struct buffer name = {0};
    int r = 0;
    for (uint32_t object = 0; r == 0 && object < pickle->objects.count; object++) {
        struct span key = torch_storage_key(pickle, object);
        uint32_t id = pickle_item(pickle, object, 0);
        const struct dtype *dtype =
            key.size ? dtype_get(torch_dtype(pickle, pickle_item(pickle, id, 1))) : NULL;
        uint64_t count;
        if (dtype && pickle_natural(pickle, pickle_item(pickle, id, 4), &count) &&
            count <= file->size / dtype->size)
            r = add_record(file, storage_name(&name, key),
                           (struct record){UINT64_MAX, count * dtype->size}, err);
    }
    for (uint32_t cell = pickle_get(keys, keys->top)->first; r == 0 && cell;) {
        uint32_t number = intern_find(
            &file->names, storage_name(&name, pickle_text(keys, pickle_next(keys, &cell))));
        if (number == NO_INDEX)
            break;
        file->records.at[number].offset = offset += sizeof(uint64_t);
        if ((offset += file->records.at[number].size) > file->size)
            r = damaged(err, "it is truncated");
    }
    for (size_t i = 0; r == 0 && i < file->records.count; i++)
        if (file->records.at[i].offset == UINT64_MAX)
            r = damaged(err, "a storage is missing, or of an unknown dtype");
    buffer_free(&name);
    return r;
}

/* Nothing says how long the pickles are, so more is read until they parse. */
static int open_legacy(struct torch_file *file, struct error *err) {
    struct pickle keys = {0};
    uint64_t end = 0, most = MIN(file->size, LEGACY_PICKLES_MAX);
    int r = -EBADMSG;
    while (r == -EBADMSG && file->pickled.count < most) {
        uint64_t have = file->pickled.count, wanted = MIN(MAX(8 * have, MIB), most);
        r = torch_file_read(file, (struct record){have, wanted - have}, &file->pickled, err);
        if (r == 0)
            r = parse_legacy(file, &keys, &end, err);
    }
    if (r == 0)
        r = add_legacy_storages(file, &keys, end, err);
    pickle_free(&keys);
    return r;
}

/* The first pickle starts with its protocol, and from protocol 4 on with a frame. */
static bool is_legacy(struct span start) {
    return start.size && *start.data == 0x80 &&
           memmem(start.data, MIN(start.size, TORCH_FILE_START), LEGACY_MAGIC,
                  strlen(LEGACY_MAGIC));
}

bool torch_file_begins(struct span start) {
    /* The length of a safetensors header could spell a zip's signature, but then an opening brace
     * follows it. */
    return is_legacy(start) ||
           (span_starts_with(start, span_of("PK\3\4")) && (start.size < 9 || start.data[8] != '{'));
}

int torch_file_open(struct torch_file *file, struct store *store, const char *name, uint64_t start,
                    uint64_t size, struct error *err) {
    *file = (struct torch_file){.start = start, .size = size};
    int r = store_open(store, name, 0, &file->object);
    if (r < 0)
        return error_system(err, r, "opening it");
    struct object_status status = file->object->status;
    if (start > status.size || (size != TO_THE_END && size > status.size - start))
        return error_set(err, -EBADMSG,
                         "the file is truncated, or a Git LFS pointer; restore it or use another "
                         "checkpoint");
    if (size == TO_THE_END) {
        file->size = status.size - start;
        r = torch_file_read(file, (struct record){0, MIN(file->size, TORCH_FILE_START)},
                            &file->pickled, err);
        file->is_legacy = r == 0 && is_legacy(buffer_span(&file->pickled));
        buffer_truncate(&file->pickled, 0);
    }
    return r < 0 ? r : file->is_legacy ? open_legacy(file, err) : open_zip(file, err);
}

void torch_file_close(struct torch_file *file) {
    object_close(file->object);
    intern_free(&file->names);
    vec_free(&file->records);
    buffer_free(&file->pickled);
    pickle_free(&file->pickle);
}

int torch_file_storage(const struct torch_file *file, struct span key, struct record *record,
                       struct error *err) {
    struct buffer name = {0};
    int r = find_record(file, storage_name(&name, key), record, err);
    buffer_free(&name);
    return r == 0 ? damaged(err, "a tensor's bytes are missing") : MIN(r, 0);
}

struct span torch_storage_key(const struct pickle *pickle, uint32_t storage) {
    if (pickle_get(pickle, storage)->kind != OBJECT_PERSISTENT)
        return (struct span){0};
    return pickle_text(pickle, pickle_item(pickle, pickle_item(pickle, storage, 0), 2));
}
