"""PyTorch's older names for save and load."""

from typing import Any

from ._load import LoadResult, load
from ._report import SaveReport
from ._save import save


def save_state_dict(
    state_dict: Any,
    storage_writer: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
) -> SaveReport:
    """`save`, with the arguments in PyTorch's older order. `coordinator_rank` changes nothing."""
    return save(
        state_dict,
        storage_writer=storage_writer,
        process_group=process_group,
        no_dist=no_dist,
        planner=planner,
    )


def load_state_dict(
    state_dict: Any,
    storage_reader: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
) -> LoadResult:
    """`load`, with the arguments in PyTorch's older order. `coordinator_rank` changes nothing."""
    return load(
        state_dict,
        storage_reader=storage_reader,
        process_group=process_group,
        no_dist=no_dist,
        planner=planner,
    )
