#include "client/lib/resend.h"

#include <fcntl.h>
#include <unistd.h>

void resend_keep(struct resend *resend, struct buffer *frame, const int *descriptors,
                 size_t count) {
    resend->frame = *frame;
    *frame = (struct buffer){0};
    while (resend->count < count) {
        int own = descriptors[resend->count];
        int copy = resend->descriptors[resend->count++] =
            own < 0 ? -1 : fcntl(own, F_DUPFD_CLOEXEC, 0);
        if (own >= 0 && copy < 0) {
            resend_drop(resend);
            return;
        }
    }
}

void resend_drop(struct resend *resend) {
    buffer_free(&resend->frame);
    while (resend->count)
        if (resend->descriptors[--resend->count] >= 0)
            close(resend->descriptors[resend->count]);
}
