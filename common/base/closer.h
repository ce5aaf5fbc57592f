/* Closing descriptors in the background. On a cluster's file system even close() may wait for a
 * server, which an event loop must not do. */
#pragma once

#include <stdbool.h>

/* A process with an event loop calls this first. Returns false if memory or a thread cannot be
 * had. */
bool closer_start(void);

/* Waits until every descriptor that was handed over is closed. */
void closer_stop(void);

/* Takes the descriptor, and ignores -1. Without closer_start() it is closed at once. Callable from
 * any thread. */
void close_in_background(int descriptor);
