"""Objects that are stored as the name of their class and their parts, without pickle."""

import argparse
import collections
import dataclasses
import enum
import functools
import importlib
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import _generators

SCALARS = frozenset((type(None), bool, int, float, str, bytes))
SEQUENCES = (list, tuple, collections.deque)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_BASES = (collections.OrderedDict, dict, *SEQUENCES, set, frozenset)
_FACTORIES: dict[Any, str] = {kind: kind.__name__ for kind in (int, float, str, list, set, dict)}
_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__")


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


_STANDARD = {
    class_name(kind): kind
    for kind in (
        *_NAMESPACES,
        *_BASES,
        collections.Counter,
        collections.defaultdict,
        collections.UserDict,
        types.MappingProxyType,
        torch.Size,
    )
}


@dataclasses.dataclass(frozen=True, eq=False)
class ObjectParts:
    """An object as the name of its class and the parts from which it can be built again."""

    name: str
    content: Any
    """A dict of items or of fields, a list or tuple of items, a set, or some other plain value."""
    detail: dict[str, Any]
    """Whatever else is needed to build the object, such as a deque's maxlen."""


def pickles_as_attributes(kind: type) -> bool:
    """Whether pickle would save the attributes of this class's objects and nothing else."""
    for base in kind.__mro__[:-1]:
        if base is types.SimpleNamespace:
            continue
        # The pickle hooks that a frozen dataclass with slots gets also save only its attributes.
        hooks = (vars(base)[name] for name in _PICKLE_HOOKS if name in vars(base))
        if any(getattr(hook, "__module__", None) != "dataclasses" for hook in hooks):
            return False
        if "__new__" in vars(base) and base.__module__ != "typing":
            return False
    return True


def is_record(node: Any) -> bool:
    """Whether the node is a dataclass or a namespace. Such records are saved field by field."""
    kind: type = type(node)
    named = hasattr(kind, "__dataclass_fields__") or issubclass(kind, _NAMESPACES)
    return named and not issubclass(kind, Mapping) and pickles_as_attributes(kind)


def fields_of(node: Any) -> dict[str, Any]:
    declared = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    found = {f.name: getattr(node, f.name) for f in declared if hasattr(node, f.name)}
    for base in type(node).__mro__[:-1]:
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__"):
                found |= {name: getattr(node, name)} if hasattr(node, name) else {}
    return found | getattr(node, "__dict__", {})


def is_frozen(node: Any) -> bool:
    return bool(getattr(getattr(type(node), "__dataclass_params__", None), "frozen", False))


def _detail_of(node: Any) -> dict[str, Any]:
    detail: dict[str, Any] = {}
    if isinstance(node, collections.deque):
        detail["maxlen"] = node.maxlen
    elif isinstance(node, tuple) and hasattr(node, "_fields"):
        detail["fields"] = tuple(node._fields)
    elif isinstance(node, collections.defaultdict) and node.default_factory in _FACTORIES:
        detail["factory"] = _FACTORIES[node.default_factory]
    attributes = getattr(node, "__dict__", None)
    if attributes is node:
        detail["keys are attributes"] = True
    elif attributes and isinstance(node, Mapping):
        # Only scalar attributes are saved, since a mapping usually stores its items in the others.
        own = {k: v for k, v in attributes.items() if type(v) in SCALARS and k not in node}
        detail |= {"attributes": own} if own else {}
    elif attributes:
        detail["attributes"] = dict(attributes)
    return detail


def to_parts(node: Any) -> ObjectParts | None:
    """Returns the parts of a container of any class, a record, an enum or a random generator.
    Returns None for anything else."""
    if kind := _generators.kind_of(node):
        return ObjectParts(kind, _generators.state_of(node), {})
    name = class_name(type(node))
    if isinstance(node, enum.Enum):
        return ObjectParts(
            name, node.value if isinstance(node, enum.Flag) else node.name, {"enum": 1}
        )
    if isinstance(node, Mapping):
        return ObjectParts(name, dict(node.items()), _detail_of(node))
    if isinstance(node, (*SEQUENCES, set, frozenset)):
        plain = tuple if isinstance(node, tuple) else list if isinstance(node, SEQUENCES) else set
        return ObjectParts(name, plain(node), _detail_of(node))
    return as_record(node) if is_record(node) else None


def as_record(node: Any) -> ObjectParts:
    return ObjectParts(class_name(type(node)), fields_of(node), {"record": 1})


def set_attributes(node: Any, attributes: Mapping[str, Any]) -> Any:
    for name, value in attributes.items():
        object.__setattr__(node, name, value)
    return node


def _build(kind: Any, parts: ObjectParts, content: Any) -> Any:
    """Builds an object from its parts. It runs no constructor of the user's, except that of a
    mapping which is not a dict."""
    detail = parts.detail
    if issubclass(kind, enum.Enum):
        return kind[content] if isinstance(content, str) else kind(content)
    if "record" in detail:
        return set_attributes(kind.__new__(kind), content)
    base: Any = next((base for base in _BASES if issubclass(kind, base)), None)
    if base is None or kind is torch.Size or hasattr(kind, "n_sequence_fields"):
        return kind(content)
    if base in (tuple, frozenset):
        made = base.__new__(kind, content)
    elif base is collections.OrderedDict:
        made = base.__new__(kind)
        for key, item in content.items():
            base.__setitem__(made, key, item)
    else:
        made = base.__new__(kind)
        base.__init__(made, content, *([detail["maxlen"]] if "maxlen" in detail else ()))
    if "factory" in detail:
        made.default_factory = {name: kind for kind, name in _FACTORIES.items()}[detail["factory"]]
    if "keys are attributes" in detail:
        object.__setattr__(made, "__dict__", made)
    return set_attributes(made, detail.get("attributes", {}))


def _is_data_only(kind: type) -> bool:
    """Whether objects of this class can be made from data alone, and run no code until they are
    used."""
    data = issubclass(kind, (enum.Enum, *_BASES)) and not hasattr(kind, "__del__")
    return data or (issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_unflatten__"))


def _look_up(name: str, module: Any) -> type | None:
    found = module
    for level in name.partition(":")[2].split("."):
        found = getattr(found, "__dict__", {}).get(level)
    return found if isinstance(found, type) else None


class AllowedClasses:
    """The classes whose objects a load may build. With `or_plain`, an object of any other class
    becomes its plain content; otherwise it is an error."""

    def __init__(self, allow_pickle: bool, or_plain: bool = False) -> None:
        self.allow_pickle, self.or_plain = allow_pickle, or_plain
        self._in_state: dict[type, None] = {}

    def add_from(self, node: Any, seen: set[int] | None = None) -> None:
        """Allows the classes that occur in `node`, a part of the state that is loaded into."""
        seen = set() if seen is None else seen
        if type(node) in SCALARS or isinstance(node, torch.Tensor) or id(node) in seen:
            return
        seen.add(id(node))
        if _generators.kind_of(node):
            self._in_state[type(node)] = None
        elif parts := to_parts(node):
            self.add(type(node))
            content = parts.content
            if isinstance(content, dict | list | tuple | set):
                for item in (*content, *(content.values() if isinstance(content, dict) else ())):
                    self.add_from(item, seen)

    def add(self, kind: type) -> None:
        self._in_state[kind] = None

    def for_unpickling(self) -> list[Any]:
        return [kind for kind in self._in_state if kind not in (dict, list, tuple)]

    def find(self, name: str) -> type | None:
        if name in _STANDARD:
            return _STANDARD[name]
        own = {class_name(kind): kind for kind in self._in_state}
        module, _, qualified = name.partition(":")
        if name in own:
            return own[name]
        found = _look_up(name, sys.modules.get(module))
        if found and (self.allow_pickle or _is_data_only(found)):
            return found
        # The class may have moved, for example from __main__ into a module.
        same_named = [kind for kind in own.values() if kind.__name__ == qualified.split(".")[-1]]
        if len(same_named) == 1:
            return same_named[0]
        try:
            return _look_up(name, importlib.import_module(module)) if self.allow_pickle else None
        except ImportError:
            return None

    def builder(self, parts: ObjectParts, kind: type | None = None) -> Callable[[Any], Any]:
        """Returns a function that builds the object from its content. Raises ValueError if the
        object cannot be built."""
        if parts.name in _generators.NAMES:
            return functools.partial(_generators.new_generator, parts.name)
        shown = parts.name.replace(":", ".")
        if not (kind := kind or self.find(parts.name)):
            if self.or_plain:
                return lambda content: content
            raise ValueError(
                f"it holds a {shown}, and the state has no object of that class; put one there"
                + (
                    ", or make the class importable"
                    if self.allow_pickle
                    else ". Or have the class imported, as for a pickled object: pass "
                    "allow_pickle=True if you trust this checkpoint"
                )
            )
        if issubclass(kind, enum.Enum) and not issubclass(kind, enum.Flag):
            if parts.content not in kind.__members__:
                raise ValueError(f"{shown} no longer has the member {parts.content!r}")
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
            saved = parts.detail.get("fields", len(parts.content))
            if saved not in (kind._fields, len(kind._fields)):
                raise ValueError(
                    f"it was saved with the fields {saved}, and {kind.__name__} has {kind._fields}"
                )
        return functools.partial(_build, kind, parts)
