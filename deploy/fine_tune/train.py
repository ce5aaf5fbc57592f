"""The trainer that the demo launches under torchrun: once to train and die, once to resume."""

import argparse
import hashlib
import json
import os
import signal
import time
from pathlib import Path
from typing import Any

import dcpd
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from background_work import await_background_work
from stagers import stagers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

SENTENCES = [
    "A checkpoint is whole or absent, so a crash leaves the old state or the new one, never a mix.",
    "The trainer copies its tensors once, and the daemon writes them while training goes on.",
    "Each rank holds some rows of every weight, and a load can cut those rows in any other way.",
]


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(f"  {text}", flush=True)


class Trainer:
    def __init__(self, source: str, pretrained: bool) -> None:
        ranks = int(os.environ["WORLD_SIZE"])
        self.device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
        if self.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("cpu:gloo,cuda:nccl" if self.device == "cuda" else "gloo")
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)
        auto: Any = transformers.AutoModelForCausalLM
        self.model = auto.from_pretrained(source, dtype=torch.float32)
        if not pretrained:
            # So that not one weight comes from anywhere but the checkpoint.
            for parameter in self.model.parameters():
                parameter.detach().zero_()
        self.model.train().to(self.device)
        mesh = init_device_mesh(self.device, (ranks,))
        for module in self.model.modules():
            if isinstance(module, torch.nn.ModuleList):
                for block in module:
                    fully_shard(block, mesh=mesh)
        fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.state: dict[str, Any] = {"model": self.model, "optim": self.optimizer, "step": 0}
        size = sum(parameter.numel() for parameter in self.model.parameters())
        say(f"{size / 1e6:.0f}M parameters, FSDP2 and AdamW on {ranks} {self.device.upper()} ranks")

    def train_step(self) -> None:
        sentence = SENTENCES[dist.get_rank() % len(SENTENCES)]
        tokens = self.tokenizer(sentence, return_tensors="pt").input_ids.to(self.device)
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.state["step"] += 1
        say(f"step {self.state['step']}: loss {loss.item():.4f}")

    def fingerprints(self) -> dict[str, int]:
        """One for each weight and optimizer tensor, found without dcpd. It sums a hash of each row
        and its number, and so does not depend on which rank holds the row."""
        tensors: dict[str, Any] = {}
        for name, parameter in self.model.named_parameters():
            tensors[name] = parameter
            tensors |= {f"{name}:{k}": v for k, v in self.optimizer.state[parameter].items()}
        rank, ranks = dist.get_rank(), dist.get_world_size()
        own = dict.fromkeys(tensors, 0)
        for name, tensor in tensors.items():
            if isinstance(tensor, DTensor):
                rows, first = tensor.to_local(), rank * -(-len(tensor) // ranks)
            else:
                rows, first = tensor.view(1, -1)[: int(rank == 0)], 0
            for number, row in enumerate(rows.detach().cpu().numpy(), first):
                digest = hashlib.blake2b(row.tobytes(), digest_size=16, salt=b"%d" % number)
                own[name] += int.from_bytes(digest.digest(), "little")
        parts: list[Any] = [None] * ranks
        dist.all_gather_object(parts, own)
        return {name: sum(part[name] for part in parts) for name in own}


def timed(start_save: Any) -> list[float]:
    """The slowest rank's stall and time to durable."""
    await_background_work()
    dist.barrier()
    start = time.perf_counter()
    pending = start_save()
    stall = time.perf_counter() - start
    pending.result()
    times = torch.tensor([stall, time.perf_counter() - start])
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.tolist()


def train_and_die(trainer: Trainer, folder: Path) -> None:
    # PyTorch's background thread needs a group of its own; dcpd needs none.
    background = dist.new_group(backend="gloo")
    staging = stagers(pinned=trainer.device == "cuda")

    def save_with_pytorch() -> Any:
        model, optim = get_state_dict(trainer.model, trainer.optimizer)
        return dcp.async_save(  # type: ignore[attr-defined]
            {"model": model, "optim": optim, "step": trainer.state["step"]},
            checkpoint_id=folder / f"pytorch-{trainer.state['step']}",
            async_stager=next(staging),
            process_group=background,  # type: ignore[arg-type]
        )

    times: dict[str, list[list[float]]] = {"dcpd": [], "PyTorch": []}
    for _ in range(2):
        trainer.train_step()
        path = folder / f"step-{trainer.state['step']}"
        times["dcpd"].append(timed(lambda path=path: dcpd.async_save(trainer.state, path)))
        times["PyTorch"].append(timed(save_with_pytorch))
    checkpointer = dcpd.Checkpointer(folder / "run", trainer.state, memory_every=1)
    trainer.train_step()
    step = trainer.state["step"]
    report = {"times": times, "step": step, "fingerprints": trainer.fingerprints()}
    if dist.get_rank() == 0:
        (folder / "before.json").write_text(json.dumps(report))

    checkpointer.step(step)
    say(f"step {step} is in the daemon's memory, and nowhere else: SIGKILL")
    os.kill(os.getpid(), signal.SIGKILL)


def resume(trainer: Trainer, folder: Path) -> None:
    start = time.perf_counter()
    with dcpd.Checkpointer(folder / "run", trainer.state, memory_every=1) as checkpointer:
        step, source = checkpointer.resume(), checkpointer.resumed_from
        say(f"resumed step {step} from {source} in {time.perf_counter() - start:.1f} s")
    report = {"step": step, "from": source, "fingerprints": trainer.fingerprints()}
    if dist.get_rank() == 0:
        (folder / "after.json").write_text(json.dumps(report))
    trainer.train_step()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phase", choices=["train", "resume"])
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    trainer = Trainer(arguments.model, pretrained=arguments.phase == "train")
    (train_and_die if arguments.phase == "train" else resume)(trainer, arguments.folder)


if __name__ == "__main__":
    main()
