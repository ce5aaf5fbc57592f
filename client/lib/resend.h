/* A request's frame and descriptors, kept until the daemon has begun the request, so that they can
 * be sent again after a reconnect. */
#pragma once

#include "common/base/vec.h"

enum {
    REQUEST_DESCRIPTORS_MAX = 4 /* a folder, an export's two folders, and the GPU fd channel */
};

/* A zeroed struct holds nothing. */
struct resend {
    struct buffer frame; /* empty if the request cannot be sent again */
    int descriptors[REQUEST_DESCRIPTORS_MAX];
    size_t count;
    unsigned attempts;
    bool awaited; /* the daemon has rejected the request, and is about to end the connection */
};

/* Takes the frame, and duplicates the descriptors. If that fails, nothing is kept. */
void resend_keep(struct resend *resend, struct buffer *frame, const int *descriptors, size_t count);

/* Releases what was kept, once the request has begun or ended. */
void resend_drop(struct resend *resend);
