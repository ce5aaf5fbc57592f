/* Declarations that the files of the S3 store share. */
#pragma once

#include "common/store/s3/request.h"
#include "common/store/store.h"

struct s3_store {
    struct store store;
    struct s3_session *session;
    int descriptor; /* -1 for a folder that was opened from another */
    _Atomic uint64_t touched_ms;
    pthread_mutex_t mutex;
    pthread_cond_t tasks_ended;
    unsigned running_tasks; /* guarded by `mutex` */
    char prefix[];          /* empty, or ends in a slash */
};

static inline struct s3_store *s3_of(const struct store *store) {
    return CONTAINER_OF(store, struct s3_store, store);
}

/* The buffer holds one byte more than S3 allows in a key, so the service rejects a truncated key.
 */
struct s3_key {
    char text[1024 + 2];
};

struct s3_key s3_key_of(const struct store *store, const char *name);

/* These functions implement the store operations of the same names. */
int s3_create(struct store *store, const struct upload_options *options, struct upload **out);
int s3_create_copy(struct store *store, const struct upload_options *options, struct store *from,
                   const char *name, struct upload **out);
uint64_t s3_part_size(uint64_t bulk_size);
int s3_write(struct upload *upload, struct span data, uint64_t offset);
int s3_seal(struct upload *upload);
int s3_finish(struct upload *upload);
void s3_release(struct upload *upload);
void s3_start_task(struct store *store, void (*run)(void *argument), void *argument);

/* If `name` is the temporary name of an upload, aborts that upload. Does nothing for other names.
 */
int s3_abort(struct store *store, const char *name);

/* Copies an object within its bucket, on the server. */
int s3_copy_object(struct store *store, const char *from, const char *to, bool only_if_absent);
