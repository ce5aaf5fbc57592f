"""The trainer of these examples: it resumes, snapshots every step, and stops when it is asked to.
    torchrun train.py ROOT [STEPS]
It leaves ROOT/finished once it has taken all its steps."""

import os
import pathlib
import sys

import dcpd
import torch
import torch.distributed as dist


def main() -> None:
    root, steps = pathlib.Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 100_000
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optim": optimizer, "rng": dcpd.RNG()}

    with dcpd.Checkpointer(root, state, every="30min", memory_every=1, keep=3) as checkpointer:
        for step in range(checkpointer.resume() + 1, steps + 1):
            batch = torch.randn(32, 256, device=device)
            torch.nn.functional.mse_loss(model(batch), batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpointer.step(step)
            if checkpointer.should_stop:
                break
    if not checkpointer.should_stop:
        (root / "finished").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
