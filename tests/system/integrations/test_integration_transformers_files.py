"""The weights, adapters, configs and tokenizers that dcpd writes for from_pretrained."""

import dcpd
import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from dcpd.integrations.transformers import Trainer
from harness import raises
from hugging_face import (
    build,
    launched,
    names_in,
    weights,
)
from trainer_runs import PLAIN, At, lora, opened, train, trainer_for

LONG = pytest.mark.long


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.module = torch.nn.Sequential(torch.nn.Embedding(32, 4), torch.nn.BatchNorm1d(6))

    def forward(self, input_ids, labels):
        return {"loss": (self.module(input_ids) - 1).square().mean()}


def two_adapters():
    model = lora(build(), use_dora=True, target_modules=["q_proj", "embed_tokens"])
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj"]))
    return model


def prompted():
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    )
    return peft.get_peft_model(build(), config)


def with_own_adapter():
    model = build()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return model


MODELS = {
    "fused": lambda: build(
        transformers.MixtralForCausalLM, num_local_experts=2, hidden_size=16, intermediate_size=8
    ),
    "renamed": lambda: build(transformers.GPTNeoXForCausalLM),
    "plain": Plain,
    "adapters": two_adapters,
    "prompt": prompted,
    "add_adapter": with_own_adapter,
}


@pytest.mark.parametrize(
    "name",
    [name if name in ("fused", "renamed") else pytest.param(name, marks=LONG) for name in MODELS],
)
def test_the_weight_files_are_those_of_the_plain_trainer(daemon, tmp_path, name):
    from safetensors.numpy import load_file

    def files(folder):
        found = (path for path in folder.rglob("*.safetensors") if path.parent.name != "dcpd")
        return {
            (path.relative_to(folder), key): (array.shape, array.tobytes())
            for path in found
            for key, array in load_file(path).items()
        }

    run = {"make": MODELS[name], "max_steps": 3, "save_steps": 2, "remove_unused_columns": False}
    expected, _ = train(PLAIN, tmp_path / "plain", **run)
    train(Trainer, tmp_path / "out", killed_after=2, **run)
    assert train(Trainer, tmp_path / "out", resume=True, **run) == (expected, [3])
    for step in ("checkpoint-2", "checkpoint-3"):
        assert files(tmp_path / "out" / step) == files(tmp_path / "plain" / step) != {}


def test_each_checkpoint_has_the_config_and_tokenizer_of_its_step(daemon, tmp_path):
    @launched(1)
    def _(rank):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        trainer = trainer_for(Trainer, tmp_path, save_steps=1, max_steps=4)
        trainer.processing_class = tokenizer
        trainer.add_callback(At(2, lambda: tokenizer.add_tokens(["b"])))
        trainer.add_callback(At(3, lambda: setattr(trainer.model.config, "stage", 2)))
        trainer.train()

    folders = [tmp_path / name for name in names_in(tmp_path)]
    opened_tokenizers = map(transformers.PreTrainedTokenizerFast.from_pretrained, folders)
    assert [*map(len, opened_tokenizers)] == [1, 1, 2, 2]
    assert ["stage" in (one / "config.json").read_text() for one in folders] == [0, 0, 0, 1]


def test_save_only_model_leaves_no_state(daemon, tmp_path):
    actual, _ = train(Trainer, tmp_path, save_only_model=True, save_total_limit=1)
    assert names_in(tmp_path) == ["checkpoint-10"] and opened(tmp_path / "checkpoint-10") == actual
    assert len([*tmp_path.rglob("*.safetensors")]) == 1


@pytest.mark.parametrize("make", [lambda: lora(build(), bias="all"), two_adapters])
def test_a_peft_model_exports_as_an_adapter(daemon, tmp_path, make):
    def changed():
        model = make()
        for name, parameter in model.named_parameters():
            if parameter.requires_grad or "lora_" in name:
                parameter.detach().normal_()
        return model

    def load(folder):
        model = peft.PeftModel.from_pretrained(build(), folder)
        if (folder / "other").exists():
            model.load_adapter(folder / "other", "other")
        return weights(model)

    saved, out = tmp_path / "saved", tmp_path / "out"

    @launched(2)
    def _(rank):
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        dcpd.save({"model": dist.fsdp.fully_shard(changed(), mesh=mesh)}, saved)
        if rank:
            return
        dcpd.export(saved, out, key="model", adapter=make())
        with raises("has no 'base_model"):
            dcpd.export(saved, out, adapter=make())
        with raises("must be a PeftModel"):
            dcpd.export(saved, out, adapter=build())
        with raises("learned prompt"):
            dcpd.export(saved, out, adapter=prompted())
        build().save_pretrained(tmp_path / "base")
        with raises("holds a model"):
            dcpd.export(saved, tmp_path / "base", key="model", adapter=make())

    assert load(out) == weights(changed()) != weights(make())
