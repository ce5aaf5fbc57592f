"""Runs of a small model under Accelerate."""

import accelerate
import torch
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from hugging_face import (
    build,
    launched,
    samples,
    scaler,
    use_fsdp2,
    weights,
)

PLAIN = accelerate.Accelerator


class Progress:
    def __init__(self):
        self.step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Training:
    def __init__(
        self, kind, project, fsdp=False, limit=None, stateful=False, scaled=False, **options
    ):
        if fsdp:
            use_fsdp2()
        self.accelerator = accelerator = kind(
            cpu=True,
            project_config=ProjectConfiguration(
                str(project), automatic_checkpoint_naming=bool(project), total_limit=limit
            ),
            dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=stateful),
            step_scheduler_with_optimizer=False,
        )
        if scaled:
            accelerator.scaler = scaler()
        model = build(**options)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
        loader = torch.utils.data.DataLoader(samples(60), 6 // accelerator.num_processes)
        self.model, self.optimizer, self.scheduler, self.loader = accelerator.prepare(
            model, optimizer, scheduler, loader
        )
        assert all(hasattr(p, "full_tensor") == fsdp for p in self.model.parameters())
        self.progress, self.stateful = Progress(), stateful
        accelerator.register_for_checkpointing(self.progress)
        torch.manual_seed(accelerator.process_index)
        # A stateful loader is to find its place by itself.
        self._batches = None if stateful else list(self.loader)

    def run(self, until, save_every=None):
        batches = iter(self.loader if self.stateful else self._batches[self.progress.step :])
        while self.progress.step < until:
            self.accelerator.backward(self.model(**next(batches)).loss)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            self.progress.step += 1
            if save_every and self.progress.step % save_every == 0:
                self.accelerator.save_state()
        return weights(self.accelerator.unwrap_model(self.model))


def undisturbed(ranks, **options):
    return launched(ranks)(lambda rank: Training(PLAIN, "", **options).run(8))[0]
