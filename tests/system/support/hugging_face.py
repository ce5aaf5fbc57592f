"""What the tests of Transformers' Trainer and of Accelerate share."""

import os

import accelerate
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, PartialState
from harness import die, on_ranks

SIZES = {
    "vocab_size": 32,
    "hidden_size": 8,
    "intermediate_size": 6,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 1,
    # So that a resume that gets the generators wrong ends with other weights.
    "attention_dropout": 0.3,
}
LLAMA = transformers.LlamaForCausalLM


def build(kind=LLAMA, seed=0, **options):
    torch.manual_seed(seed)
    return kind(kind.config_class(**SIZES | options))


def samples(count):
    rows = torch.randint(32, (count, 6), generator=torch.Generator().manual_seed(5))
    return [{"input_ids": row, "labels": row} for row in rows]


def scaler():
    """The scales are not powers of two, so that a wrong scale changes the rounding."""
    return torch.amp.GradScaler("cpu", growth_factor=1.3, growth_interval=3)


def weights(model):
    """Returns the weights as bytes, which a rank can send before it ends."""
    state = sorted(model.state_dict().items())
    whole = ((name, t.full_tensor() if hasattr(t, "full_tensor") else t) for name, t in state)
    return {name: tensor.numpy().tobytes() for name, tensor in whole}


def launched(count, **deaths):
    """Works like on_ranks(), with the variables by which Accelerate knows a launch on CPUs."""

    def variables(rank):
        names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        common = {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        return common | {name: str(value) for name, value in names.items() if count > 1}

    # The ranks would inherit the world size that an earlier test has left in this process.
    AcceleratorState._reset_state(reset_partial_state=True)
    return on_ranks(count, variables, **deaths)


def use_fsdp2():
    """Accelerate chooses FSDP only among GPUs, though its code for FSDP2 also runs on CPUs. This
    makes that choice for the rest of the process."""
    assert dist.is_initialized()
    choose = AcceleratorState.__init__

    def choose_fsdp(state, *args, **kwargs):
        choose(state, *args, **kwargs)
        if state.distributed_type != accelerate.DistributedType.FSDP:
            state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=2,
                auto_wrap_policy="transformer_based_wrap",
                cpu_ram_efficient_loading=False,
            )
            state.distributed_type = accelerate.DistributedType.FSDP
            PartialState._shared_state["distributed_type"] = state.distributed_type

    AcceleratorState.__init__ = choose_fsdp


def die_together():
    if dist.is_initialized():
        dist.barrier()
    die()


def names_in(folder):
    return sorted(name for name in os.listdir(folder) if name.startswith("checkpoint"))
