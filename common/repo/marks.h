/* A mark is an empty object in a step's folder, whose name says something about the step. */
#pragma once

#include "common/format/file_names.h"

/* A pin belongs to the newest committed step that has its mark. */
struct file_name pin_mark(const char *pin);

/* Returns the pin that a file of this name marks, or an empty span. */
struct span pin_of_mark(const char *name);

/* This mark says that a resume has found the checkpoint with this id damaged. */
struct file_name damage_mark(struct checkpoint_id id);
bool is_damage_mark(const char *name);
