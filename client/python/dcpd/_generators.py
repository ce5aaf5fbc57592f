"""Saving and restoring random generators, and keeping restored data loaders from advancing them."""

import contextlib
import random
import sys
from collections.abc import Iterable
from typing import Any

import torch

NAMES = ("torch:Generator", "random:Random", "numpy.random:Generator", "numpy.random:RandomState")
_TORCH, _PYTHON, _NUMPY, _LEGACY = NAMES
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def kind_of(node: Any) -> str | None:
    """Returns one of NAMES for a random generator, and None for anything else."""
    kind = type(node)
    if kind is torch.Generator or kind is random.Random:
        return _TORCH if kind is torch.Generator else _PYTHON
    module = sys.modules.get("numpy.random")
    if module and kind in (module.Generator, module.RandomState):
        return _NUMPY if kind is module.Generator else _LEGACY
    return None


def state_of(generator: Any) -> Any:
    if isinstance(generator, GlobalGenerators):
        return generator.state_dict()
    kind = kind_of(generator)
    if kind == _TORCH:
        return generator.device.type, bytes(generator.get_state().tolist())
    if kind == _PYTHON:
        return generator.getstate()
    return generator.bit_generator.state if kind == _NUMPY else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> Any:
    kind = kind_of(generator)
    if isinstance(generator, GlobalGenerators):
        generator.load_state_dict(state)
    elif kind == _TORCH:
        generator.set_state(torch.tensor(list(state[1]), dtype=torch.uint8, device="cpu"))
    elif kind == _PYTHON:
        generator.setstate(state)
    elif kind == _NUMPY:
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
    return generator


def algorithm_of(kind: str, state: Any) -> str:
    """Names the algorithm that a state belongs to. A generator accepts only states of its own
    algorithm."""
    return str(kind if kind == _PYTHON else state[0] if kind == _TORCH else state["bit_generator"])


def new_generator(kind: str, state: Any) -> Any:
    algorithm = algorithm_of(kind, state)
    if kind in (_TORCH, _PYTHON):
        return set_state(torch.Generator(algorithm) if kind == _TORCH else random.Random(), state)
    import numpy.random

    if algorithm not in _BIT_GENERATORS:
        raise ValueError(f"NumPy has no bit generator {algorithm!r}")
    made = numpy.random.Generator if kind == _NUMPY else numpy.random.RandomState
    return set_state(made(getattr(numpy.random, algorithm)()), state)


class GlobalGenerators:
    """The global generators of Python, NumPy, torch and the current GPU."""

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


def shield_from_loaders(objects: Iterable[Any], generators: list[Any]) -> None:
    """Keeps restored data loaders from advancing the `generators`. Call it before those are
    restored. A restored loader creates a new iterator, which draws a seed that the saved run had
    drawn long before."""
    for node in objects:
        for found in (node, *getattr(node, "__dict__", {}).values()):
            if isinstance(found, torch.nn.Module) or not hasattr(type(found), "state_dict"):
                continue
            if isinstance(found, torch.utils.data.DataLoader):
                _shield_from_next_iterator(found, generators)
            elif isinstance(found, Iterable):
                found.state_dict()  # type: ignore[attr-defined]


def _shield_from_next_iterator(loader: Any, generators: list[Any]) -> None:
    """Undoes the random draws of the loader's next iterator, once the program creates it. Creating
    the iterator now would make its workers fetch batches before the program has called the
    sampler's set_epoch()."""

    def make_iterator() -> Any:
        del loader._get_iterator
        own = [state_of(generator) for generator in generators]
        try:
            return loader._get_iterator()
        finally:
            for generator, state in zip(generators, own, strict=True):
                set_state(generator, state)

    loader._get_iterator = make_iterator
