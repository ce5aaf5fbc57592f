"""Parts of a state that differ by rank."""

import contextlib
import random
from typing import Any, Generic, Literal, TypeVar

import torch

from ._errors import CheckpointError

T = TypeVar("T")
OnResize = Literal["error", "keep"]


class RankLocal(Generic[T]):
    """Marks a tensor, value, container or object of which each rank saves and loads its own.

    A load under another world size fails, or with `on_resize="keep"` leaves `value` as it is.
    """

    __module__ = "dcpd"

    def __init__(self, value: T, on_resize: OnResize = "error") -> None:
        if on_resize not in ("error", "keep"):
            raise CheckpointError(f'on_resize is {on_resize!r}, but must be "error" or "keep"')
        self.value, self.on_resize = value, on_resize

    def __repr__(self) -> str:
        return f"RankLocal({self.value!r})"


class _Generators:
    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "torch": torch.get_rng_state()}
        with contextlib.suppress(ImportError):
            import numpy

            state["numpy"] = numpy.random.get_state(legacy=False)
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        torch.set_rng_state(state["torch"])
        if "numpy" in state:
            with contextlib.suppress(ImportError):
                import numpy

                numpy.random.set_state(state["numpy"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])


class RNG(RankLocal[_Generators]):
    """This rank's generators: Python's, NumPy's, torch's, and that of its current GPU."""

    __module__ = "dcpd"

    def __init__(self, on_resize: OnResize = "error") -> None:
        super().__init__(_Generators(), on_resize)

    def __repr__(self) -> str:
        return "RNG()"
