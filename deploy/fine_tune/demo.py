"""Fine-tunes a model on 2 ranks, kills them after a snapshot in memory, and resumes on 3."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]


def fetch(names: list[str]) -> str:
    for name in names:
        if os.path.isdir(name):
            return name
        print(f"Fetching {name}", flush=True)
        try:
            return snapshot_download(
                name, allow_patterns=["*.json", "*.txt", "*.model", "*.safetensors"]
            )
        except Exception as error:
            print(f"  not available: {str(error).splitlines()[0]}", flush=True)
    sys.exit("No model could be fetched; pass --model with the name or folder of a causal model.")


def launch(ranks: int, phase: str, model: str, folder: Path, report: str) -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    script = Path(__file__).with_name("train.py")
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    # torchrun takes the kill badly, so its words are shown only if something else went wrong.
    done = subprocess.run(
        [*torchrun, f"--nproc-per-node={ranks}", str(script), phase, model, str(folder)],
        env={"OMP_NUM_THREADS": str(threads), "DCPD_JOB": "demo"} | os.environ,
        stderr=subprocess.PIPE,
        text=True,
    )
    as_planned = "SIGKILL" in done.stderr if phase == "train" else done.returncode == 0
    if not as_planned or not (folder / report).exists():
        sys.exit(f"{done.stderr}\nThe trainers failed.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="deploy/demo", description=__doc__)
    parser.add_argument("--model", help=f"a name or folder (default: {', else '.join(MODELS)})")
    parser.add_argument("--folder", default="/var/tmp", help="where checkpoints go for the while")
    arguments = parser.parse_args()
    if not os.path.isdir(arguments.folder):
        parser.error(f"--folder: {arguments.folder} is not a folder")
    start = time.monotonic()
    model = fetch([arguments.model] if arguments.model else MODELS)

    with tempfile.TemporaryDirectory(prefix="dcpd-demo-", dir=arguments.folder) as name:
        folder = Path(name)
        print("Training on 2 ranks", flush=True)
        launch(2, "train", model, folder, "before.json")
        print("Resuming on 3 ranks", flush=True)
        launch(3, "resume", model, folder, "after.json")
        before, after = (
            json.loads((folder / f"{n}.json").read_text()) for n in ("before", "after")
        )
        size = sum(file.stat().st_size for file in (folder / "step-1").iterdir())

    print(f"\nasync_save of {size / 1e9:.2f} GB, state_dict() included, in seconds")
    print(f"{'':24}{'stall':>8}{'durable':>10}")
    for number, which in enumerate(("first", "second")):
        for library, times in before["times"].items():
            print(f"{f'{library}, {which} save':24}{times[number][0]:8.2f}{times[number][1]:10.2f}")

    saved, loaded = before["fingerprints"], after["fingerprints"]
    if differing := sorted(name for name in saved | loaded if saved.get(name) != loaded.get(name)):
        sys.exit(f"\n{len(differing)} tensors differ after the resume, among them {differing[0]}")
    if after["step"] != before["step"]:
        sys.exit(f"\nKilled after step {before['step']}, the run resumed step {after['step']}")
    print(
        f"\nNo step was lost: killed after step {before['step']}, and resumed from {after['from']}."
    )
    print(f"All {len(saved)} weight and optimizer tensors are bit-identical after the resume.")
    print(f"The demo took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
