#include "common/repo/frozen.h"

#include "common/repo/root.h"
#include "common/tensor/piece.h"

#define BLOCK BLOCK_SIZE_DEFAULT
#define READ_SIZE (4 * MIB)

void frozen_hash_blocks(struct span data, struct hash *blocks) {
    for (size_t at = 0; at < data.size; at += BLOCK)
        blocks[at / BLOCK] = hash_of((struct span){data.data + at, MIN(BLOCK, data.size - at)});
}

struct hash frozen_hash(const struct hash *blocks, uint64_t file_size) {
    return hash_of(
        (struct span){(const uint8_t *)blocks, divide_up(file_size, BLOCK) * sizeof *blocks});
}

void frozen_file_find(struct frozen_file *file, struct store *root, int64_t step,
                      const char *name) {
    struct store *folder = NULL;
    struct blobs names = {0};
    struct error ignored;
    size_t before_tag = strcspn(name, ".") + 1;
    bool listed =
        root_open_step(root, step, 0, &folder, &ignored) == 0 && store_list(folder, &names) == 0;
    for (size_t i = 0; listed && !file->folder && i < blobs_count(&names); i++) {
        struct span found = blobs_get(&names, i);
        if (strncmp(listed_name(&names, i), name, before_tag) == 0 &&
            found.size <= sizeof file->name.text) {
            memcpy(file->name.text, found.data, found.size);
            file->folder = store_ref(folder);
        }
    }
    blobs_free(&names);
    store_unref(folder);
}

static bool has_blocks(struct object *object, const struct hash *blocks) {
    uint64_t size = object->status.size;
    uint8_t *data = aligned_alloc(BULK_ALIGNMENT, READ_SIZE);
    struct hash found[READ_SIZE / BLOCK];
    bool same = data;
    for (uint64_t at = 0; same && at < size; at += READ_SIZE) {
        size_t length = MIN(READ_SIZE, size - at);
        if ((same = object_read(object, data, length, at) == 0))
            frozen_hash_blocks((struct span){data, length}, found);
        same =
            same && !memcmp(found, blocks + at / BLOCK, divide_up(length, BLOCK) * sizeof *found);
    }
    free(data);
    return same;
}

bool frozen_file_matches(const struct frozen_file *file, const struct hash *blocks, uint64_t size) {
    struct object *object = NULL;
    if (!file->folder || (file->known && !hash_equal(file->hash, frozen_hash(blocks, size))) ||
        store_open(file->folder, file->name.text, READ_BULK, &object) < 0)
        return false;
    bool untouched = file->known && object->status.modified_ns == file->status.modified_ns;
    bool same = object->status.size == size && (untouched || has_blocks(object, blocks));
    object_close(object);
    return same;
}

void frozen_file_replace(struct frozen_file *file, struct store *folder, struct file_name name,
                         struct hash hash) {
    bool changing = file->known && !hash_equal(file->hash, hash);
    struct object *object = NULL;
    frozen_file_free(file);
    if (store_open(folder, name.text, 0, &object) == 0)
        *file = (struct frozen_file){store_ref(folder), name, true, hash, object->status, changing};
    object_close(object);
}

void frozen_file_free(struct frozen_file *file) {
    store_unref(file->folder);
    *file = (struct frozen_file){0};
}
