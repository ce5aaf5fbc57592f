"""The types and helpers that _restore.py and _restore_leaves.py share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ._classes import ObjectParts
from ._errors import CheckpointError
from ._paths import Path, dotted

Apply = Callable[[], Any]
"""The result of planning. It is called once the tensors have been read, and returns the node that
takes the old node's place."""


class RestoreMode(NamedTuple):
    in_place: bool = True
    """Whether containers are changed in place. It is false inside an object's state, which the
    object's load_state_dict() puts in place."""
    exact: bool = False
    """Whether the result gets exactly the saved keys. No key then counts as missing."""
    fill: bool = True
    """Whether the state's tensors and arrays are filled in place, instead of being replaced."""
    parameter: Any = None
    """The parameter whose optimizer state is being restored, if any."""


EXACT = RestoreMode(in_place=False, exact=True, fill=False)


@contextlib.contextmanager
def loading(path: Path) -> Iterator[None]:
    """Turns an error from rebuilding an object into a CheckpointError that names its path."""
    try:
        yield
    except (ValueError, TypeError, ImportError, AttributeError, KeyError) as error:
        raise CheckpointError(f"cannot load '{dotted(path)}': {error}") from error


def content_of(saved: Any) -> Any:
    return saved.content if isinstance(saved, ObjectParts) else saved
