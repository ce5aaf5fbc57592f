"""Hugging Face folders in and out, with from_pretrained as the oracle."""

import json
import shutil
import warnings

import dcpd
import pytest
import torch
import transformers
from harness import assert_same, on_ranks, raises
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

SIZES = {
    "vocab_size": 32,
    "hidden_size": 8,
    "intermediate_size": 6,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
FP8 = torch.float8_e4m3fn
WHOLE = dcpd.LoadResult([], [])


def build(name, seed=0, **options):
    torch.manual_seed(seed)
    kind = getattr(transformers, name)
    sizes = SIZES | {"bos_token_id": 1, "eos_token_id": 1}
    model = kind(kind.config_class(**sizes | options))
    for parameter in model.parameters():
        parameter.detach().normal_()
    return model


def weights(model):
    state = sorted(model.state_dict().items())
    return {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in state}


def fresh(like, dim=None):
    """A model of the same class with other weights, which is sharded if `dim` is given."""
    model = type(like)(like.config)
    return model if dim is None else shard(model, dim)


def shard(model, dim=0):
    def placement(parameter):
        even = parameter.dim() > dim and parameter.shape[dim] % 2 == 0
        return torch.distributed.tensor.Shard(dim if even else 0)

    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)), shard_placement_fn=placement)


def edit(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})


def assert_loads_as_from_pretrained(model, folder, **options):
    oracle, info = type(model).from_pretrained(folder, output_loading_info=True, **options)
    assert not info["missing_keys"]

    @on_ranks(2)
    def _(rank):
        warnings.filterwarnings("error", ".*no rank has loaded")
        for dim in (None, 0, 1):
            target = fresh(model, dim)
            assert dcpd.load(target, folder) == WHOLE
            assert_same(weights(target), weights(oracle))


def test_gpt2_as_hugging_face_publishes_it(daemon, tmp_path):
    """Its names lack the model's first level, its head is tied, and it has obsolete buffers."""
    model = build("GPT2LMHeadModel")
    model.transformer.save_pretrained(tmp_path)
    edit(tmp_path, lambda tensors: tensors | {"h.0.attn.bias": torch.ones(2, 2)})
    assert_loads_as_from_pretrained(model, tmp_path)

    @on_ranks(1)
    def _(rank):
        untied = fresh(model)
        untied.lm_head.weight = torch.nn.Parameter(torch.zeros(32, 8))
        dcpd.load({"model": torch.compile(untied)}, tmp_path, rename={"": "model"})
        assert_same(weights(untied), weights(model))

        with dcpd.Checkpointer(tmp_path / "run", {"model": (target := fresh(model))}) as saver:
            saver.resume(initial=tmp_path)
        assert_same(weights(target), weights(model))

        classifier = transformers.GPT2ForSequenceClassification(model.config)
        with raises("has no 'score.weight'; .* strict=False"):
            dcpd.load(classifier, tmp_path)
        assert dcpd.load(classifier, tmp_path, strict=False).missing_keys == ["score.weight"]
        assert_same(weights(classifier.transformer), weights(model.transformer))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MixtralForCausalLM", {"num_local_experts": 11}),
        ("Qwen3MoeForCausalLM", {"num_experts": 4, "moe_intermediate_size": 5, "head_dim": 4}),
    ],
)
def test_experts_are_fused(daemon, tmp_path, name, options):
    model = build(name, num_experts_per_tok=2, **options)
    model.save_pretrained(tmp_path / "hugging_face", max_shard_size="2KB")
    assert ".experts.3." in (tmp_path / "hugging_face" / "model.safetensors.index.json").read_text()
    assert_loads_as_from_pretrained(model, tmp_path / "hugging_face")

    @on_ranks(1)
    def _(rank):
        with raises("has no .*gate_up_proj.* pass rename=") as caught:
            dcpd.load(fresh(model).state_dict(), tmp_path / "hugging_face")
        assert "strict" not in str(caught.value)

        export = dcpd.Export(tmp_path / "out", copy_from=tmp_path / "hugging_face")
        dcpd.save(model, tmp_path / "saved", export=export)
        assert_same(weights(type(model).from_pretrained(tmp_path / "out")), weights(model))

        model.save_pretrained(tmp_path / "part")
        edit(tmp_path / "part", lambda old: {n: t for n, t in old.items() if ".1." not in n})
        target = fresh(model)
        before = {name: t.clone() for name, t in weights(target).items()}
        with raises("transformers makes .*experts.* check that the files are complete"):
            dcpd.load(target, tmp_path / "part", strict=False)
        assert_same(weights(target), before)


def quantize(folder, block=4):
    """Rewrites the folder in FP8, and returns the weights that this stands for."""
    stored, exact = load_file(folder / "model.safetensors"), {}
    for name, weight in list(stored.items()):
        if weight.dim() == 2 and ("_proj" in name or ".experts." in name):
            scale = torch.rand([-(-size // block) for size in weight.shape]) / 100
            stored |= {name: weight.to(FP8), f"{name}_scale_inv": scale}
            spread = scale.repeat_interleave(block, 0).repeat_interleave(block, 1)
            weight = stored[name].float() * spread[: weight.shape[0], : weight.shape[1]]
        exact[name] = weight
    edit(folder, lambda _: stored)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [block, block]}
    (folder / "config.json").write_text(json.dumps(config))
    return exact


def test_fp8_experts_are_scaled_and_fused_and_export_unquantized(daemon, tmp_path):
    model = build("MixtralForCausalLM", num_local_experts=3)
    for name in ("fp8", "exact"):
        model.save_pretrained(tmp_path / name)
    exact = quantize(tmp_path / "fp8")
    edit(tmp_path / "exact", lambda _: exact)
    oracle = type(model).from_pretrained(tmp_path / "exact")

    @on_ranks(2)
    def _(rank):
        target = fresh(model, 1)
        assert dcpd.load(target, tmp_path / "fp8") == WHOLE
        assert_same(weights(target), weights(oracle))

        out = tmp_path / f"out{rank}"
        dcpd.export(tmp_path / "fp8", out, dtype=torch.bfloat16, copy_from=tmp_path / "fp8")
        opened = type(model).from_pretrained(out)
        assert not hasattr(opened.config, "quantization_config")
        assert_same(weights(opened), {name: t.bfloat16() for name, t in weights(oracle).items()})
        with raises("is quantized, but the model's config.json has no quantization_config"):
            dcpd.export(tmp_path / "fp8", out, copy_from=tmp_path / "exact")
        dcpd.export(tmp_path / "fp8", out, copy_from=tmp_path / "fp8")
        assert "quantization_config" in json.loads((out / "config.json").read_text())


def test_rules_come_from_transformers_whatever_they_do(daemon, tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers import core_model_loading as core

    attention = [f"self_attn.{letter}_proj.weight" for letter in "qkv"]
    rules = [
        core.WeightRenaming("blocks", "layers"),
        core.WeightConverter("self_attn.qkv.weight", attention, [core.Chunk(0)]),
        core.WeightConverter("mlp.kernel", "mlp.down_proj.weight", [core.Transpose(0, 1)]),
        core.WeightConverter(
            "mlp.both",
            ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
            [core.Interleave(0), core.Chunk(0)],
        ),
    ]
    conversion_mapping.get_checkpoint_conversion_mapping("llama")
    table = conversion_mapping._checkpoint_conversion_mapping_cache
    monkeypatch.setitem(table, "LlamaForCausalLM", rules)
    model = build("LlamaForCausalLM")
    model.save_pretrained(tmp_path)
    assert "model.blocks.0.mlp.both" in load_file(tmp_path / "model.safetensors")
    assert_loads_as_from_pretrained(model, tmp_path)


def test_the_files_are_those_that_transformers_chooses(daemon, tmp_path):
    models = [build("LlamaForCausalLM", seed) for seed in range(5)]
    folder = tmp_path / "hugging_face"
    models[0].save_pretrained(folder, max_shard_size="2KB")
    models[1].save_pretrained(tmp_path / "single")
    shutil.copy(tmp_path / "single" / "model.safetensors", folder)
    save_file(models[2].state_dict(), folder / "consolidated.safetensors", {"format": "pt"})
    torch.save(models[3].state_dict(), folder / "pytorch_model.bin")
    places = {name: f"{len(name) % 2}.bin" for name in models[4].state_dict()}
    for file in set(places.values()):
        part = {name: t for name, t in models[4].state_dict().items() if places[name] == file}
        torch.save(part, folder / file)
    index = {"metadata": {}, "weight_map": places}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))

    @on_ranks(1)
    def _(rank):
        def check(number):
            target = fresh(models[0])
            assert dcpd.load(target, folder) == WHOLE
            assert_same(weights(target), weights(type(target).from_pretrained(folder)))
            assert_same(weights(target), weights(models[number]))

        with dcpd.Checkpointer(tmp_path / "run", {"model": (target := fresh(models[0]))}) as saver:
            saver.resume(initial=folder)
        assert_same(weights(target), weights(models[1]))
        gone = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
        for number, file in zip((1, 0, 3), gone, strict=True):
            check(number)
            (folder / file).unlink()
        check(4)
        config = json.loads((folder / "config.json").read_text())
        named = config | {"transformers_weights": "consolidated.safetensors"}
        (folder / "config.json").write_text(json.dumps(named))
        check(2)

        dcpd.save(models[1], tmp_path / "saved", export=folder)
        check(1)


def test_a_base_folder_loads_into_a_peft_model(daemon, tmp_path):
    import peft

    base = build("GPT2LMHeadModel")
    base.transformer.save_pretrained(tmp_path / "hugging_face")
    options = {"target_modules": ["c_attn"], "modules_to_save": ["ln_f"], "fan_in_fan_out": True}

    def adapted(model):
        torch.manual_seed(7)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))

    oracle = adapted(type(base).from_pretrained(tmp_path / "hugging_face"))

    @on_ranks(2)
    def _(rank):
        model = shard(adapted(fresh(base)))
        result = dcpd.load(model, tmp_path / "hugging_face")
        assert sorted(result.missing_keys) == [name for name in weights(model) if "lora_" in name]
        assert_same(weights(model), weights(oracle))
        dcpd.save(model, tmp_path / "saved")
        with raises("of a PEFT model.*merge_and_unload"):
            dcpd.export(tmp_path / "saved", tmp_path / "out", copy_from=tmp_path / "hugging_face")


@pytest.mark.parametrize("method", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_a_base_folder_is_refused_under_an_adapter_made_of_other_weights(daemon, tmp_path, method):
    import peft

    base = build("LlamaForCausalLM")
    base.save_pretrained(tmp_path)

    @on_ranks(1)
    def _(rank):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], **method)
        model = peft.get_peft_model(build("LlamaForCausalLM", 1), config)
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        with raises("adapter 'default' was computed from .* before get_peft_model"):
            dcpd.load(model, tmp_path)
        assert_same(dict(model.state_dict()), before)
        dcpd.load(model, tmp_path, strict=False)
        assert_same(model.lm_head.weight.data, base.lm_head.weight.data)


def test_an_export_opens_as_the_weights_that_were_saved(daemon, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    build("LlamaForCausalLM", 1).bfloat16().save_pretrained(base)
    model = build("LlamaForCausalLM")
    average = torch.optim.swa_utils.AveragedModel(model)
    average.update_parameters(model)

    @on_ranks(1)
    def _(rank):
        def check(dtype):
            opened, info = type(model).from_pretrained(out, output_loading_info=True)
            assert not any(info.values())
            assert_same(weights(opened), {name: t.to(dtype) for name, t in weights(model).items()})

        dcpd.save({"ema": average, "system": {"net": model}}, saved := tmp_path / "saved")
        dcpd.export(saved, out, key="ema", copy_from=base)
        check(torch.float32)
        # Over the model and config that are there.
        dcpd.export(saved, out, key="ema", dtype=torch.half)
        check(torch.half)
        with raises("all names start with 'net.'"):
            dcpd.export(saved, out, key="system", copy_from=base)
        dcpd.export(saved, out, key="system", copy_from=base, rename={"net": ""})
        check(torch.float32)
        (out / "adapter_config.json").write_text("{}")
        with raises("transformers would open that adapter"):
            dcpd.export(saved, out, key="ema")


def test_an_export_replaces_a_diffusers_model(daemon, tmp_path):
    from diffusers import PriorTransformer

    sizes = {"num_attention_heads": 1, "attention_head_dim": 4, "num_layers": 1, "embedding_dim": 4}
    old, new = PriorTransformer(**sizes), PriorTransformer(**sizes)
    old.save_pretrained(tmp_path / "single")
    old.save_pretrained(tmp_path / "single", variant="fp16")
    old.save_pretrained(tmp_path / "sharded", max_shard_size="2KB")

    @on_ranks(1)
    def _(rank):
        dcpd.load(target := PriorTransformer(**sizes), tmp_path / "single")
        assert_same(weights(target), weights(old))
        dcpd.save(new, tmp_path / "saved")
        for name, source in (("single", None), ("sharded", None), ("new", tmp_path / "single")):
            dcpd.export(tmp_path / "saved", tmp_path / name, copy_from=source)
            assert_same(weights(PriorTransformer.from_pretrained(tmp_path / name)), weights(new))
            assert_same(dict(sorted(dcpd.read(tmp_path / name).items())), weights(new))
        assert not (tmp_path / "single" / "diffusion_pytorch_model.safetensors").exists()
