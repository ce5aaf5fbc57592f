"""Trains a tiny model with the Trainer. Kill it and start it again: it loses no step.

python transformers_trainer.py OUTPUT_DIR [STEPS]
"""

import sys

import torch
from dcpd.integrations.transformers import Trainer
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments, set_seed

output_dir, steps = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 1000
set_seed(0)
config = AutoConfig.for_model("gpt2", vocab_size=256, n_embd=64, n_layer=2, n_head=2)
data = [{"input_ids": row, "labels": row} for row in torch.randint(256, (512, 32))]
args = TrainingArguments(output_dir, max_steps=steps, save_steps=100, save_total_limit=2)
trainer = Trainer(
    AutoModelForCausalLM.from_config(config), args, train_dataset=data, memory_every=1
)
trainer.train(resume_from_checkpoint="auto")
