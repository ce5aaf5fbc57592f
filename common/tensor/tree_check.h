/* Whether the key paths of a layout form one tree. */
#pragma once

#include "common/tensor/layout.h"

/* Fails if a leaf has others under it, or if a container is used as two kinds of container. An
 * empty mapping with leaves under it is no fault; it is marked in `superseded`, one flag a leaf. */
int tree_check(const struct layout *layout, bool *superseded, struct error *err);
