/* Checks whether the key paths of a layout form one tree. */
#pragma once

#include "common/tensor/layout.h"

/* Fails if a leaf has other leaves under it, or if one path is used as two kinds of container. An
 * empty mapping with leaves under it is allowed, and is marked in `superseded`, which has a flag
 * for each leaf. */
int tree_check(const struct layout *layout, bool *superseded, struct error *err);
