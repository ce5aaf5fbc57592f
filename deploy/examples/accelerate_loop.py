"""Trains a tiny model with Accelerate, and goes on from its newest checkpoint if it has one.

python accelerate_loop.py PROJECT_DIR [STEPS]
"""

import contextlib
import sys

import torch
from accelerate.utils import ProjectConfiguration, set_seed
from dcpd.integrations.accelerate import Accelerator

project_dir, steps = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 1000
project = ProjectConfiguration(project_dir, automatic_checkpoint_naming=True, total_limit=2)
accelerator = Accelerator(project_config=project)
set_seed(0, device_specific=True)
model = torch.nn.Linear(64, 1)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

SAVE_EVERY = 10
with contextlib.suppress(FileNotFoundError):
    accelerator.load_state()
done = accelerator.save_iteration * SAVE_EVERY
accelerator.print(f"training from step {done}")

for step in range(done + 1, steps + 1):
    inputs = torch.randn(32, 64, device=accelerator.device)
    accelerator.backward((model(inputs) - inputs.sum(1, keepdim=True)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if step % SAVE_EVERY == 0:
        accelerator.save_state()
accelerator.end_training()
