/* Parsing what people type, and formatting what they read. */
#pragma once

#include "common/base/error.h"
#include "common/base/vec.h"

/* Parses "64G", "64 GiB", "1.5gb", "4096", or "50%" of `whole`. K, M, G and T are powers of 1024,
 * with or without "iB"; KB, MB, GB and TB are powers of 1000. */
int parse_size(const char *text, uint64_t whole, uint64_t *bytes, struct error *err);

/* Parses "250ms", "30s", "10 min" or "2h". A bare number is seconds. */
int parse_duration(const char *text, uint64_t *ms, struct error *err);

/* A short text that is returned by value, so that it can be an argument of printf:
 * show_size(n).text. */
struct shown {
    char text[256];
};

struct shown show_size(uint64_t bytes);
/* "[4, 3]" */
struct shown show_numbers(const uint64_t *numbers, size_t count);
/* "rank 3" or "ranks 0-7, 12", from ascending numbers. */
struct shown show_ranks(const uint32_t *ranks, size_t count);
struct shown show_duration(uint64_t ms);
/* Text from outside, with control characters escaped and its middle cut if it is long. */
struct shown show_text(struct span text);

/* Appends all of `text`, with control characters and invalid UTF-8 escaped. */
void buffer_add_escaped(struct buffer *out, struct span text);

bool is_utf8(struct span text);

/* In the pattern, # stands for one or more decimal digits, and % for 16 hexadecimal digits. */
bool text_matches(const char *text, const char *pattern);

/* Fails unless a file's contents are UTF-8 text. Moves `text` past a byte order mark. */
int text_require_utf8(struct span *text, struct error *err);

/* Appends the path, absolute if the current folder is known, and without slashes at its end. */
void path_spell_out(struct buffer *out, const char *path);

/* Returns the index of the known word that a misspelt one was most likely meant to be. */
size_t text_nearest(const char *typed, const char *const *known, size_t count);
