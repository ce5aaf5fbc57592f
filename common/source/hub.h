/* Files of safetensors or torch.save() as a source: one file, or a folder of them with or without
 * an index, as on the Hugging Face Hub and as PyTorch's HuggingFaceStorageWriter leaves them. */
#pragma once

#include "common/source/files.h"

#define HUB_INDEX "model.safetensors.index.json"
#define HUB_SINGLE "model.safetensors"
#define HUB_CONFIG "config.json"
#define DIFFUSERS_STEM "diffusion_pytorch_model"

int hub_stamp(struct store *store, const char *file, struct checkpoint_stamp *stamp,
              struct error *err);
int hub_read(struct store *store, const char *file, struct checkpoint_index *checkpoint_index,
             struct error *err);
