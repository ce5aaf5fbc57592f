"""Times a checkpoint of Lightning and of torchtitan with dcpd, beside the framework's own best
setting, on one rank with a real model and AdamW. Exits with 1 if a target is missed.

The stall is the time for which the framework's call keeps the trainer, and with torchtitan also its
wait before the next optimizer step. A framework's own save is durable once its files are synced."""

import argparse
import concurrent.futures
import contextlib
import logging
import multiprocessing
import os
import pathlib
import queue
import statistics
import sys
import tempfile
import time
import warnings

import lightning
import torch
import torch.distributed as dist
import transformers
from background_work import await_background_work
from dcpd.integrations.lightning import CheckpointIO
from dcpd.integrations.torchtitan import CheckpointManager
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from processes import Daemon
from torchtitan.components import checkpointer, optim

TOKENS = 64
# Asking torch.cuda would keep the forked contestants from using it.
HAS_GPU = os.path.exists("/dev/nvidiactl")


def loss_of(model):
    tokens = torch.arange(TOKENS, device=model.device).unsqueeze(0)
    return model(input_ids=tokens, labels=tokens).loss


def start_clock():
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def with_lightning(model, folder, setting, steps):
    plugin = CheckpointIO() if setting == "dcpd" else AsyncCheckpointIO(TorchCheckpointIO())
    times = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model.train()

        def training_step(self, batch):
            return loss_of(model)

        def on_train_batch_end(self, *_):
            path, start = folder / f"{self.global_step}.ckpt", start_clock()
            self.trainer.save_checkpoint(path, weights_only=False)
            stall = time.perf_counter() - start
            plugin.teardown()
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            times.append((stall, time.perf_counter() - start))
            await_background_work()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(
        plugins=plugin, devices=1, max_epochs=1, **dict.fromkeys(off, False)
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(range(steps)))
    return times


def with_torchtitan(model, folder, setting, steps):
    """Its Trainer needs GPUs and its own models, so this makes the calls that it would make."""
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    parts = [model.to("cuda" if HAS_GPU else "cpu")]
    adam = optim.OptimizersContainer.Config(optimizers=[optim.AdamW.Config(pattern=".*")])
    optimizers = adam.build(model_parts=parts)
    schedulers = optim.LRSchedulersContainer.Config(warmup_steps=1)
    if setting == "dcpd":
        config = CheckpointManager.Config(interval=1)
    else:
        config = checkpointer.CheckpointManager.Config(interval=1, async_mode=setting)
    manager = config.build(
        model_parts=parts,
        optimizers=optimizers,
        lr_schedulers=schedulers.build(optimizers=optimizers, training_steps=100),
        ema=None,
        extra_states={},
        sd_adapter=None,
        base_folder=str(folder),
    )
    manager.load()
    loss_of(model).backward()
    times, ends = [], queue.SimpleQueue()
    for step in range(1, steps + 1):
        optimizers.step()
        start = start_clock()
        manager.save(step)
        stall = time.perf_counter() - start
        manager.save_future.add_done_callback(lambda _: ends.put(time.perf_counter()))
        loss_of(model).backward()
        waiting = start_clock()
        manager.maybe_wait_for_staging()
        stall += time.perf_counter() - waiting
        manager.maybe_wait_for_saving()
        times.append((stall, ends.get() - start))
        await_background_work()
    manager.close()
    return times


# Each with its own best setting, and how many times shorter dcpd's stall is to be.
FRAMEWORKS = {
    "lightning": (with_lightning, "AsyncCheckpointIO", 5),
    "torchtitan": (with_torchtitan, "async_with_pinned_mem" if HAS_GPU else "async", 1),
}


def contest(train, setting, folder, options):
    """Returns the medians of the stall and of the time to durable, after a save to warm up."""
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    times = train(model, pathlib.Path(folder), setting, options.saves + 1)
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def contest_in_child(train, setting, options):
    with (
        tempfile.TemporaryDirectory(prefix="dcpd-bench-") as runtime,
        tempfile.TemporaryDirectory(prefix="dcpd-bench-", dir=options.folder) as folder,
        contextlib.closing(Daemon(f"{runtime}/only")),
        concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child,
    ):
        return child.submit(contest, train, setting, folder, options).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--saves", type=int, default=5, help="how many are timed")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to write to")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()

    missed = False
    print(f"{'':12}{'setting':23}{'stall':>9}{'durable':>10}")
    for name in options.frameworks:
        train, best, target = FRAMEWORKS[name]
        stalls = []
        for setting in (best, "dcpd"):
            stall, durable = contest_in_child(train, setting, options)
            stalls.append(stall)
            print(f"{name:12}{setting:23}{stall:7.3f} s{durable:8.2f} s", flush=True)
        ratio = stalls[0] / stalls[1]
        missed |= ratio < target
        verdict = "MISSED" if ratio < target else "met"
        print(f"{'':12}the stall is {ratio:.1f}x shorter; target {target}x: {verdict}", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
