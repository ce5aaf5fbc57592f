/* Safetensors files as a source: one file, or a folder of them with or without an index, as on the
 * Hugging Face Hub and as PyTorch's HuggingFaceStorageWriter leaves them. */
#pragma once

#include "common/source/source.h"

#define HUB_INDEX "model.safetensors.index.json"
#define HUB_SINGLE "model.safetensors"

int hub_stamp(const struct folder *folder, struct checkpoint_stamp *stamp, struct error *err);
int hub_read(const struct folder *folder, struct catalogue *catalogue, struct error *err);
