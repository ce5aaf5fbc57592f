/* Reads files of safetensors or torch.save(): one file, or a folder of them with or without an
 * index, as on the Hugging Face Hub and as PyTorch's HuggingFaceStorageWriter writes them. */
#pragma once

#include "common/source/files.h"

#define HF_INDEX "model.safetensors.index.json"
#define HF_SINGLE "model.safetensors"
#define HF_CONFIG "config.json"
#define DIFFUSERS_STEM "diffusion_pytorch_model"

int hf_stamp(struct store *store, const char *file, struct checkpoint_stamp *stamp,
             struct error *err);
int hf_read(struct store *store, const char *file, struct checkpoint_index *checkpoint_index,
            struct error *err);
