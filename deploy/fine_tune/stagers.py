"""PyTorch's side of a comparison: in the demo, the benchmark and the GPU check."""

import itertools
from collections.abc import Iterator

from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions


def _can_reuse() -> bool:
    """In PyTorch 2.11 a stager closes itself after one use."""
    stager = DefaultStager(StagingOptions(False, False, False, False))
    stager.stage({})
    try:
        stager.stage({})
    except KeyError:
        return False
    return True


def stagers(*, pinned: bool = False, shared: bool = False) -> Iterator[DefaultStager]:
    """One for each save: the same one, with its buffers, if this PyTorch allows that."""
    options = StagingOptions(pinned, shared, False, pinned)
    if _can_reuse():
        return itertools.repeat(DefaultStager(options))
    return map(DefaultStager, itertools.repeat(options))
