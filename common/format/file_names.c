#include "common/format/file_names.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/text.h"
#include "common/format/slot.h"

#define UNFINISHED_START ".dcpd-"

enum {
    HALF_TAG = 16
};

static const char *const unfinished_words[] = {
    [UNFINISHED_MANIFEST] = "manifest", [UNFINISHED_LEASED_MANIFEST] = "leased-manifest",
    [UNFINISHED_MARKER] = "metadata",   [UNFINISHED_GUARD] = "guard",
    [UNFINISHED_FILE] = "#-#",
};

struct tag_text tag_text(struct checkpoint_id tag) {
    struct tag_text text;
    snprintf(text.text, sizeof text.text, "%016" PRIx64 "%016" PRIx64, tag.daemon, tag.save);
    return text;
}

static uint64_t read_half(const char *digits) {
    char half[HALF_TAG + 1] = "";
    memcpy(half, digits, HALF_TAG);
    return strtoull(half, NULL, 16);
}

struct checkpoint_id tag_before_ending(const char *name, size_t ending_size) {
    const char *second = name + strlen(name) - ending_size - HALF_TAG;
    return (struct checkpoint_id){read_half(second - HALF_TAG), read_half(second)};
}

struct file_name shard_name(struct checkpoint_id tag, uint32_t rank, uint32_t slot, uint32_t index,
                            uint32_t count) {
    struct file_name name;
    snprintf(name.text, sizeof name.text, "shard-%05u-model-%05u-of-%05u.%s.%s", rank + 1,
             index + 1, count, tag_text(tag).text,
             slot_is_safetensors(slot) ? "safetensors" : "dcpd");
    return name;
}

static struct file_name unfinished_with(struct checkpoint_id tag, const char *word) {
    struct file_name name;
    snprintf(name.text, sizeof name.text,
             UNFINISHED_START "%016" PRIx64 "-%016" PRIx64 "-%s.unfinished", tag.daemon, tag.save,
             word);
    return name;
}

struct file_name upload_name(struct checkpoint_id tag, uint32_t rank, uint32_t slot) {
    char word[24];
    snprintf(word, sizeof word, "%u-%u", rank, slot);
    return unfinished_with(tag, word);
}

struct file_name unfinished_name(struct checkpoint_id tag, enum unfinished_kind kind) {
    return unfinished_with(tag, unfinished_words[kind]);
}

enum unfinished_kind unfinished_name_read(const char *name, struct checkpoint_id *tag) {
    for (unsigned kind = UNFINISHED_FILE; *name == '.' && kind <= UNFINISHED_GUARD; kind++) {
        char pattern[64];
        snprintf(pattern, sizeof pattern, UNFINISHED_START "%%-%%-%s.unfinished",
                 unfinished_words[kind]);
        if (!text_matches(name, pattern))
            continue;
        const char *digits = name + strlen(UNFINISHED_START);
        *tag = (struct checkpoint_id){read_half(digits), read_half(digits + HALF_TAG + 1)};
        return (enum unfinished_kind)kind;
    }
    return UNFINISHED_NOT;
}

enum shard_name_kind shard_name_read(const char *name, struct checkpoint_id *tag) {
    *tag = (struct checkpoint_id){0};
    if (text_matches(name, "shard-#-model-#-of-#.%%.safetensors") ||
        text_matches(name, "shard-#-model-#-of-#.%%.dcpd")) {
        *tag = tag_before_ending(name, strlen(strrchr(name, '.')));
        return SHARD_NAME_OURS;
    }
    /* dcpd 0.3 gave half a tag to the files of an overwrite, and none to others. */
    if (text_matches(name, "shard-#-model-#-of-#.%.safetensors") ||
        text_matches(name, "shard-#-model-#-of-#.%.dcpd")) {
        tag->save = read_half(strchr(name, '.') + 1);
        return SHARD_NAME_OURS;
    }
    if (text_matches(name, "shard-#-model-#-of-#.dcpd"))
        return SHARD_NAME_OURS;
    return text_matches(name, "shard-#-model-#-of-#.safetensors") ? SHARD_NAME_UNTAGGED
                                                                  : SHARD_NAME_NOT;
}

struct file_name memory_name(uint32_t rank, uint32_t slot) {
    struct file_name name;
    snprintf(name.text, sizeof name.text, "rank-%u-file-%u", rank, slot);
    return name;
}

bool memory_name_read(const char *name, uint32_t *rank, uint32_t *slot) {
    if (!text_matches(name, "rank-#-file-#"))
        return false;
    *rank = (uint32_t)strtoul(strchr(name, '-') + 1, NULL, 10);
    *slot = (uint32_t)strtoul(strrchr(name, '-') + 1, NULL, 10);
    return true;
}
