/* A spool is a temporary file in which one part of an upload is assembled.
 *
 * S3 needs each part but the last to have at least 5 MiB, and a retry needs the whole part again. A
 * part that is never whole in a staging buffer is therefore collected in a file, whose pages the
 * kernel can evict, and not in memory beyond the daemon's budget. */
#pragma once

#include "common/base/vec.h"

struct spool;

/* Creates the file in the first of $TMPDIR, /var/tmp and /tmp that can be written, or in memory if
 * none can. */
int spool_new(size_t size, struct spool **out);

/* Writes to different ranges may run concurrently. A failure is explained as by error_explain(). */
int spool_write(struct spool *spool, struct span data, uint64_t offset);

/* The caller must have written every byte. The span is valid until spool_free(). */
struct span spool_content(const struct spool *spool);

/* Accepts NULL. */
void spool_free(struct spool *spool);
