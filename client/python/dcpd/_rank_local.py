"""Parts of a state that differ by rank."""

from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

from ._errors import CheckpointError
from ._generators import GlobalGenerators

T = TypeVar("T")
OnResize = Literal["error", "keep"] | Callable[[list[Any]], Any]


class RankLocal(Generic[T]):
    """Marks a tensor, value, container or object of which each rank saves and loads its own.

    A load under another world size fails. With `on_resize="keep"` it leaves `value` as it is. A
    function gets the list of all ranks' saved states instead, and returns this rank's.
    """

    __module__ = "dcpd"

    def __init__(self, value: T, on_resize: OnResize = "error") -> None:
        if not callable(on_resize) and on_resize not in ("error", "keep"):
            raise CheckpointError(
                f'on_resize is {on_resize!r}, but must be "error", "keep" or a function'
            )
        self.value, self.on_resize = value, on_resize

    def __repr__(self) -> str:
        return f"RankLocal({self.value!r})"


class RNG(RankLocal[GlobalGenerators]):
    """This rank's generators: Python's, NumPy's, torch's, and that of its current GPU."""

    __module__ = "dcpd"

    def __init__(self, on_resize: OnResize = "error") -> None:
        super().__init__(GlobalGenerators(), on_resize)

    def __repr__(self) -> str:
        return "RNG()"
