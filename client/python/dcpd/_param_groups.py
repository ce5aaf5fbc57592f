"""Matches an optimizer's parameter groups to the saved ones by their parameters, and reorders the
per-group state of its schedulers to fit."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ._errors import CheckpointError
from ._paths import Key, Path, dotted
from ._restore import content_of

Group = dict[str, Any]

MEMBERS = ("params", "param_names")
"""The keys of a group that list its parameters. All other keys are settings."""

# The lists in which PyTorch's schedulers keep an item for each group.
PER_GROUP = frozenset(
    ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
)


class Origin(NamedTuple):
    """The saved group that had the parameters of one of the optimizer's current groups."""

    group: Group | None
    """None if none of the parameters was saved."""
    numbers: list[int]
    """The positions in the saved list of the groups that had them. It is empty if those were other
    ranks' groups."""


def _settings(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in MEMBERS}


def _difference(one: Group, other: Group) -> str | None:
    """Returns the name of a setting in which two groups differ, or None."""
    one, other = _settings(one), _settings(other)
    return next((k for k in (*one, *other) if repr(one.get(k)) != repr(other.get(k))), None)


def find_origins(
    groups: Sequence[Sequence[Key]],
    saved: Sequence[Group],
    of_other_ranks: Sequence[Group],
    key_for: Callable[[Key], Key | None],
    path: Path,
) -> list[Origin]:
    """Returns the origin of each current group. `groups` has the names of each group's parameters,
    and `key_for` turns a saved key into the current name."""
    group_of = {key_for(key): g for g in (*of_other_ranks, *saved) for key in g["params"]}
    origins = []
    for number, names in enumerate(groups):
        found = {id(group_of[n]): (n, group_of[n]) for n in reversed(names) if n in group_of}
        if not found:
            by_place = not names and len(saved) == len(groups)
            origins.append(Origin(saved[number], [number]) if by_place else Origin(None, []))
            continue
        (name, group), *others = found.values()
        for other_name, other in others:
            if setting := _difference(group, other):
                raise CheckpointError(
                    f"'{dotted(path)}' has '{other_name}' and '{name}' in one parameter group, but "
                    f"they were saved in groups that differ in {setting}; group the parameters as "
                    "they were, and regroup them after the load"
                )
        numbers = [n for n, g in enumerate(saved) if id(g) in found]
        alike = [n for n, g in enumerate(saved) if not _difference(g, group)]
        origins.append(Origin(group, numbers or alike[:1]))
    return origins


def regrouping_of(
    origins: list[Origin], saved_count: int, path: Path, optimizer: Any = None
) -> "Regrouping | None":
    same = [origin.numbers for origin in origins] == [[n] for n in range(saved_count)]
    return None if same else Regrouping(origins, saved_count, path, optimizer)


def _are_named_groups(node: Any) -> bool:
    return isinstance(node, list) and all(
        isinstance(group, dict)
        and isinstance(group.get("params"), list)
        and all(isinstance(name, str) for name in group["params"])
        for group in node
    )


def check_state_dict(ours: Any, saved: Any, path: Path) -> "Regrouping | None":
    """Compares the "param_groups" of PyTorch's get_state_dict() with the saved ones, and returns
    None unless they were regrouped. set_state_dict() gives a group the settings of any saved group
    that has one of its parameters."""
    if not _are_named_groups(ours) or not _are_named_groups(saved):
        return None
    origins = find_origins([g["params"] for g in ours], saved, (), lambda key: key, path[:-1])
    # If a group has no origin, the saved groups belong to another stage of a pipeline.
    found = all(origin.group for origin in origins)
    return regrouping_of(origins, len(saved), path[:-1]) if found else None


class Regrouping(NamedTuple):
    """How an optimizer's groups relate to the saved ones, if they differ in their members or their
    order."""

    origins: list[Origin]
    saved_count: int
    path: Path
    optimizer: Any = None
    """None if the state has only the optimizer's state dict."""

    def refusal(self, path: Path) -> CheckpointError:
        return CheckpointError(
            f"the parameter groups of '{dotted(self.path)}' are not those that were saved, and "
            f"dcpd cannot tell what '{dotted(path)}' should then have for each; group the "
            "parameters as they were, or leave the scheduler out of the load"
        )

    def follow(self, scheduler: Any, ours: Any, saved: Any, path: Path) -> Any:
        """Returns a scheduler's `saved` state, with each per-group list rearranged for the current
        groups."""
        if not isinstance(content_of(saved), dict) or not isinstance(ours, dict):
            raise self.refusal(path)
        is_pytorchs = type(scheduler).__module__.startswith("torch.optim.")
        state = dict(content_of(saved))
        for key, items in state.items():
            if not isinstance(items, list | tuple):
                continue
            if key == "_schedulers" and len(items) == len(ours.get(key, ())):
                inner = zip(scheduler._schedulers, ours[key], items, strict=True)
                state[key] = [self.follow(*parts, path) for parts in inner]
            elif key in PER_GROUP:
                state[key] = self._reordered(ours.get(key), items, (*path, key))
            elif len(items) == self.saved_count and not is_pytorchs:
                raise self.refusal((*path, key))
        return state

    def _reordered(self, ours: Any, items: Sequence[Any], path: Path) -> list[Any]:
        if len(items) != self.saved_count:
            raise self.refusal(path)
        reordered = []
        for number, origin in enumerate(self.origins):
            options = [items[n] for n in origin.numbers]
            if origin.group is None and isinstance(ours, list) and number < len(ours):
                options = [ours[number]]
            if len(set(map(repr, options))) != 1:
                raise self.refusal(path)
            reordered.append(options[0])
        return reordered
