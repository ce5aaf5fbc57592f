/* Shared by the files of the S3 store. */
#pragma once

#include "common/store/s3/request.h"
#include "common/store/store.h"

struct s3_store {
    struct store store;
    struct s3_session *session;
    int descriptor; /* -1 for a folder that was opened from another */
    _Atomic uint64_t touched_ms;
    char prefix[]; /* empty, or with its final slash */
};

static inline struct s3_store *s3_of(const struct store *store) {
    return CONTAINER_OF(store, struct s3_store, store);
}

/* One byte longer than a key may be, so that the service refuses one that has been cut. */
struct s3_key {
    char text[1024 + 2];
};

struct s3_key s3_key_of(const struct store *store, const char *name);

/* These are the store's operations of the same names. */
int s3_create(struct store *store, const struct upload_options *options, struct upload **out);
int s3_create_copy(struct store *store, const struct upload_options *options, struct store *from,
                   const char *name, struct upload **out);
uint64_t s3_part_size(uint64_t bulk_size);
int s3_write(struct upload *upload, struct span data, uint64_t offset);
int s3_seal(struct upload *upload);
int s3_finish(struct upload *upload);
void s3_release(struct upload *upload);

/* If the name is an upload's temporary one, aborts that upload. */
int s3_abort(struct store *store, const char *name);

/* Copies an object on the server, in one bucket. */
int s3_copy_object(struct store *store, const char *from, const char *to, bool only_if_absent);
