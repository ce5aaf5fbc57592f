/* A store that a URL names. In the place of a folder's descriptor, its client sends a sealed memfd
 * with the URL and its own environment, from which the credentials come. So no message has a
 * secret, and the store outlives the client as an open folder does. */
#pragma once

#include "common/store/store.h"

#define S3_SCHEME "s3://"

static inline bool url_is_s3(struct span path) {
    return span_starts_with(path, span_of(S3_SCHEME));
}

/* Whether it has the scheme of any object store, even with the one slash that Python's pathlib
 * leaves.
 */
bool path_is_url(const char *path);

/* Appends it as "s3://BUCKET/PREFIX", without repeated or final slashes. Fails for other schemes.
 */
int url_spell_out(struct buffer *out, const char *url, struct error *err);

/* Returns the memfd. It holds the URL, the working folder and the variables, each with a NUL. */
int url_create_descriptor(const char *url, struct error *err);

/* Appends what it holds. Does not block. */
int url_read_descriptor(int descriptor, struct buffer *out, struct error *err);

/* libdcp has none of the libraries that S3 needs, so a program that has them sets this at its
 * start.
 */
extern const struct url_stores {
    /* Takes the descriptor, even on failure. Does not block. */
    int (*open)(int descriptor, struct store **out, struct error *err);
    /* The one that it was opened with. */
    int (*descriptor)(const struct store *store);
} * url_stores;
