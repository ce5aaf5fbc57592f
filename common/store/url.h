/* Stores that are named by a URL. In the place of a folder's descriptor, the client sends a sealed
 * memfd with the URL and its own environment, from which the credentials come. So no message holds
 * a secret, and the store outlives the client as an open folder does. */
#pragma once

#include "common/store/store.h"

#define S3_SCHEME "s3://"

static inline bool url_is_s3(struct span path) {
    return span_starts_with(path, span_of(S3_SCHEME));
}

/* Whether the path has the scheme of any object store, even with the single slash that Python's
 * pathlib leaves. */
bool path_is_url(const char *path);

/* Appends the URL as "s3://BUCKET/PREFIX", without repeated or final slashes. Fails for other
 * schemes. */
int url_spell_out(struct buffer *out, const char *url, struct error *err);

/* Returns the memfd. It holds the URL, the working folder and the variables, each with a NUL. */
int url_create_descriptor(const char *url, struct error *err);

/* Appends the contents of such a memfd. Does not block. */
int url_read_descriptor(int descriptor, struct buffer *out, struct error *err);

/* libdcp has none of the libraries that S3 needs, so a program that links them sets this pointer at
 * its start. */
extern const struct url_stores {
    /* Takes the descriptor, even on failure. Does not block. */
    int (*open)(int descriptor, struct store **out, struct error *err);
    /* Returns the descriptor with which the store was opened. */
    int (*descriptor)(const struct store *store);
} * url_stores;
