"""Runs of a small model under the Trainer of Transformers, or dcpd's."""

import json

import peft
import torch
import torch.distributed as dist
import transformers
from hugging_face import (
    LLAMA,
    build,
    die_together,
    launched,
    samples,
    use_fsdp2,
    weights,
)

PLAIN = transformers.Trainer


def lora(model, **options):
    torch.manual_seed(3)
    settings = {"r": 2, "target_modules": ["q_proj"], "modules_to_save": ["norm"]}
    return peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.2, **settings | options))


class At(transformers.TrainerCallback):
    """Calls a function as the step after `step` is about to change the weights."""

    def __init__(self, step, function):
        self.step, self.function = step, function

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.function()


def trainer_for(kind, out, model=None, callbacks=(), memory_every=None, **arguments):
    """An epoch has four steps, whatever the number of ranks."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    settings = {
        "max_steps": 10,
        "save_steps": 3,
        "per_device_train_batch_size": 6 // ranks,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(str(out), **settings | arguments)
    own = {"memory_every": memory_every} if memory_every else {}
    model = build(tie_word_embeddings=True) if model is None else model
    data = {"train_dataset": samples(48), "eval_dataset": samples(6)}
    return kind(model, args, callbacks=list(callbacks), **data, **own)


class Steps(transformers.TrainerCallback):
    def __init__(self):
        self.taken = []

    def on_step_end(self, args, state, control, **kwargs):
        self.taken.append(state.global_step)


def train(kind, out, ranks=1, resume=None, make=None, fsdp=False, killed_after=None, **options):
    """Returns the weights at the end, and the steps that this attempt has taken."""

    @launched(ranks, killed=killed_after is not None)
    def results(rank):
        if fsdp:
            use_fsdp2()
        steps = Steps()
        callbacks = [steps, At(killed_after, die_together), *options.pop("callbacks", ())]
        trainer = trainer_for(kind, out, make and make(), callbacks, **options)
        trainer.train(resume_from_checkpoint=resume)
        assert not fsdp or all(hasattr(p, "full_tensor") for p in trainer.model.parameters())
        return weights(trainer.model), steps.taken

    return results[0]


def opened(folder, kind=LLAMA):
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    return weights(model)


def opened_adapter(folder):
    return weights(peft.PeftModel.from_pretrained(build(), folder))


def progress(folder):
    return json.loads((folder / "trainer_state.json").read_text())
