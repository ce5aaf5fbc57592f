/* Writing the header of a safetensors file. */
#pragma once

#include "common/base/vec.h"

/* Starts an empty buffer. The caller adds the opening brace and the "__metadata__" entry. */
void header_begin(struct buffer *out);

/* Adds a comma and the entry. `offset` counts from the end of the header. */
void header_add_tensor(struct buffer *out, struct span name, unsigned dtype, unsigned dims,
                       const uint64_t *shape, uint64_t offset);

/* Closes the header, and pads it so that the data starts on a page. */
void header_end(struct buffer *out);

/* A JSON string. `nested` escapes it once more, for a document that is itself inside a string. */
void header_add_string(struct buffer *out, struct span text, bool nested);
void header_add_numbers(struct buffer *out, const uint64_t *numbers, size_t count);
