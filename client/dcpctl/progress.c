#include "client/dcpctl/progress.h"

#include <stdio.h>
#include <unistd.h>

#include "common/base/machine.h"
#include "common/base/text.h"

enum {
    REDRAW_MS = 100,
    BAR_WIDTH = 30,
};

static void *draw(void *argument) {
    const struct progress *progress = argument;
    for (uint64_t start = now_ms(); !progress->ended; usleep(REDRAW_MS * 1000)) {
        uint64_t total = *progress->total, done = *progress->done;
        if (!total)
            continue;
        char bar[BAR_WIDTH + 1] = "";
        memset(bar, '#', MIN(done * BAR_WIDTH / total, BAR_WIDTH));
        fprintf(stderr, "\r%s [%-*s] %s of %s, %s/s\033[K", progress->doing, BAR_WIDTH, bar,
                show_size(done).text, show_size(total).text,
                show_size(done * 1000 / MAX(now_ms() - start, REDRAW_MS)).text);
    }
    fputs("\r\033[K", stderr);
    return NULL;
}

void progress_start(struct progress *progress) {
    progress->drawing =
        isatty(STDERR_FILENO) && thread_start(&progress->thread, draw, progress) == 0;
}

void progress_end(struct progress *progress) {
    progress->ended = true;
    if (progress->drawing)
        pthread_join(progress->thread, NULL);
}
