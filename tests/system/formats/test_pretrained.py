"""A real model, from the Hugging Face Hub and back."""

import pathlib

import dcpd
import huggingface_hub
import pytest
import torch
import transformers
from harness import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

TOKENS = torch.arange(100, 116)[None]


@pytest.fixture
def pretrained():
    name, patterns = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "*.txt", "*.safetensors"]
    return pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))


def logits_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(TOKENS).logits.detach()


def test_load_train_save_export(daemon, tmp_path, pretrained):
    config = transformers.AutoConfig.from_pretrained(pretrained)
    kind = transformers.LlamaForCausalLM

    @on_ranks(2)
    def _(rank):
        with torch.device("meta"):
            model = kind(config).float()
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        model.to_empty(device="cpu")
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
        assert dcpd.load(model, pretrained) == dcpd.LoadResult([], [])

        before = model(TOKENS, labels=TOKENS)
        before.loss.backward()
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
        dcpd.save({"model": model, "step": 1}, tmp_path / "step-1")
        with torch.no_grad():
            after = model(TOKENS).logits
        if rank == 0:
            torch.save((before.logits.detach(), after), tmp_path / "logits")

    @on_ranks(1)
    def _(rank):
        before, after = torch.load(tmp_path / "logits")
        assert torch.equal(before, logits_of(pretrained))
        out = tmp_path / "out"
        dcpd.export(
            tmp_path / "step-1", out, key="model", max_file_size="300MB", copy_from=pretrained
        )
        assert torch.equal(after, logits_of(out)) and not torch.equal(after, before)
        assert transformers.AutoTokenizer.from_pretrained(out)("a").input_ids


@pytest.mark.long
def test_the_published_gpt2_loads(daemon, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(huggingface_hub.hf_hub_download("openai-community/gpt2", name))
    kind = transformers.GPT2LMHeadModel

    @on_ranks(1)
    def _(rank):
        model = kind(kind.config_class.from_pretrained(tmp_path)).eval()
        assert dcpd.load(model, tmp_path) == dcpd.LoadResult([], [])
        assert torch.equal(model(TOKENS).logits, logits_of(tmp_path))
