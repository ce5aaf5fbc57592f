"""The order in which state_dict() and load_state_dict() are called on the objects of a state."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any

from ._paths import Path


def sort_key(path: Path) -> tuple[Any, ...]:
    """Sorts paths as torch DCP sorts keys, and also works for keys of mixed types."""
    return tuple((type(key).__name__, key) for key in path)


class ObjectQueue:
    """An object may run collectives in state_dict(), so all ranks must call their objects in the
    same order, whatever the order of their dicts. Random generators come last, since the other
    objects may draw from them."""

    def __init__(self) -> None:
        self._heap: list[tuple[bool, Any, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    def add(self, path: Path, is_generator: bool, ask: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (is_generator, sort_key(path), next(self._numbers), ask))

    def run(self) -> None:
        """Runs the calls in order. A call may add the objects that it finds in an object's
        state."""
        while self._heap:
            heapq.heappop(self._heap)[-1]()
