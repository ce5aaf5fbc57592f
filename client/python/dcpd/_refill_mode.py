"""What the plans for refilling a state have in common."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ._classes import Instance
from ._errors import CheckpointError
from ._paths import Path, dotted

Commit = Callable[[], Any]
"""Is called once the tensors have been read, and returns what belongs in the old node's place."""


class Mode(NamedTuple):
    in_place: bool = True
    """False in an object's state, which its load_state_dict() is to put in place."""
    exact: bool = False
    """The result has the saved keys, and none is missing."""
    fill: bool = True
    """Tensors and arrays are filled where they are."""
    parameter: Any = None
    """The one whose optimizer state this is."""


EXACT = Mode(in_place=False, exact=True, fill=False)


@contextlib.contextmanager
def loading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, ImportError, AttributeError, KeyError) as error:
        raise CheckpointError(f"cannot load '{dotted(path)}': {error}") from error


def content_of(saved: Any) -> Any:
    return saved.content if isinstance(saved, Instance) else saved
