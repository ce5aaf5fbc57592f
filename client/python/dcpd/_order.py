"""The order in which a state's objects are asked and restored."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any

from ._paths import Path


def sort_key(path: Path) -> tuple[Any, ...]:
    """PyTorch's sorted order, also for keys of mixed types."""
    return tuple((type(key).__name__, key) for key in path)


class ObjectQueue:
    """Objects may run collectives in state_dict(), so all ranks must ask them in one order,
    whatever the order of their own dicts. Generators come last, since the others may draw."""

    def __init__(self) -> None:
        self._heap: list[tuple[bool, Any, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    def add(self, path: Path, is_generator: bool, ask: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (is_generator, sort_key(path), next(self._numbers), ask))

    def run(self) -> None:
        """An object may add those that are in its state."""
        while self._heap:
            heapq.heappop(self._heap)[-1]()
