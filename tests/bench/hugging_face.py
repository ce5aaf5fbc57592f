"""The stall and the time to durable of the Trainer and of Accelerate, with and without dcpd.

Neither has a background save for an unsharded model, so their defaults are their best settings.
Neither syncs its files, so their time to durable includes an fsync of each. dcpd's Trainer counts
as durable only once checkpoint-N is in place, with its weights for from_pretrained."""

import argparse
import copy
import os
import pathlib
import shutil
import statistics
import tempfile
import time

import accelerate
import peft
import torch
import transformers
from dcpd.integrations.accelerate import Accelerator
from dcpd.integrations.transformers import Trainer


def sync(folder):
    for path in (*folder.rglob("*"), folder, folder.parent):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


class Timer(transformers.TrainerCallback):
    reads_checkpoint = False

    def __init__(self):
        self.times = []

    def on_step_end(self, args, state, control, **kwargs):
        self.began = time.perf_counter()

    def on_save(self, args, state, control, **kwargs):
        stall = time.perf_counter() - self.began
        folder = pathlib.Path(args.output_dir, f"checkpoint-{state.global_step}")
        while not folder.exists():
            time.sleep(0.002)
        sync(folder)
        self.times.append((stall, time.perf_counter() - self.began))


def time_trainer(kind, model, tokenizer, batch, folder, saves):
    args = transformers.TrainingArguments(
        str(folder),
        max_steps=saves,
        save_steps=1,
        per_device_train_batch_size=1,
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    timer, data = Timer(), [{name: rows[0] for name, rows in batch.items()}] * saves
    trainer = kind(model, args, train_dataset=data, processing_class=tokenizer, callbacks=[timer])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return timer.times


def time_accelerate(kind, model, tokenizer, batch, folder, saves):
    accelerator = kind()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
    batch = {name: rows.to(accelerator.device) for name, rows in batch.items()}
    times = []
    for number in range(saves):
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        began = time.perf_counter()
        accelerator.save_state(folder / str(number))
        stall = time.perf_counter() - began
        if kind is Accelerator:
            accelerator.wait_for_saves()
        else:
            sync(folder / str(number))
        times.append((stall, time.perf_counter() - began))
    return times


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", default=".", help="on the storage to measure")
    parser.add_argument("--saves", type=int, default=2, help="after the first, which is apart")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer("A short sentence to train on.", return_tensors="pt")["input_ids"]
    batch = {"input_ids": tokens, "labels": tokens}
    cases = [
        ("Trainer", time_trainer, transformers.Trainer, Trainer, lambda model: model),
        ("Trainer, LoRA", time_trainer, transformers.Trainer, Trainer, with_lora),
        ("Accelerate", time_accelerate, accelerate.Accelerator, Accelerator, lambda model: model),
    ]

    print(f"{options.model} in float32 with AdamW; seconds, median of {options.saves} saves\n")
    print("| framework | saves with | first stall | stall | durable | stall is shorter by |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, measure, original, ours, adapt in cases:
        stalls = []
        for label, kind in (("its own", original), ("dcpd", ours)):
            folder = pathlib.Path(tempfile.mkdtemp(prefix="dcpd-bench-", dir=options.folder))
            try:
                model = adapt(copy.deepcopy(base))
                first, *rest = measure(kind, model, tokenizer, batch, folder, options.saves + 1)
            finally:
                shutil.rmtree(folder)
            os.sync()
            stall, durable = map(statistics.median, zip(*rest, strict=True))
            stalls.append(stall)
            ratio = f"{stalls[0] / stall:.1f}x" if kind is ours else ""
            row = (name, label, f"{first[0]:.3f}", f"{stall:.3f}", f"{durable:.3f}", ratio)
            print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
