/* The empty objects that say something about the step in whose folder they are. */
#pragma once

#include "common/format/file_names.h"

/* A pin belongs to the newest committed step that has its mark. */
struct file_name pin_mark(const char *pin);

/* The pin that a file of this name is the mark of, or nothing. */
struct span pin_of_mark(const char *name);

/* A resume has found the checkpoint with this id damaged. */
struct file_name damage_mark(struct checkpoint_id id);
bool is_damage_mark(const char *name);
