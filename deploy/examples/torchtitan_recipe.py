"""torchtitan's recipe for Llama 3 8B, with checkpoints through dcpd. On a node with 8 GPUs:
    PYTHONPATH=deploy/examples torchrun --nproc-per-node 8 -m torchtitan.train \
        --module torchtitan_recipe --config llama3_8b
Kill it and run it again, and it goes on from the last step that it finished."""

import signal
from typing import Any

from dcpd.integrations.torchtitan import CheckpointManager
from torchtitan_recipes.models import llama3


def llama3_8b() -> Any:
    config = llama3.llama3_8b()
    config.checkpointer = CheckpointManager.Config(
        interval=500, keep_latest_k=3, memory_every=1, stop_on=[signal.SIGTERM]
    )
    return config
