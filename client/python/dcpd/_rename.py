"""The `rename=` of a load: from the names in a checkpoint to those in the state."""

from collections.abc import Iterator, Mapping

from ._errors import CheckpointError
from ._paths import Key, Path, dotted, key_strings


def _prefixes(name: str) -> Iterator[str]:
    """Yields the name, then each shorter run of its leading levels, and at last ""."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def _replace(name: str, old: str, new: str) -> str:
    rest = name[len(old) :].removeprefix(".") if old else name
    return f"{new}.{rest}" if new and rest else new or rest


class Renames:
    """Each rule maps a dotted name, or the leading levels of names, to a new one. The longest rule
    that matches applies."""

    def __init__(self, given: Mapping[str, str] | None) -> None:
        names = (*given, *given.values()) if isinstance(given, Mapping) else (given or "",)
        if not all(isinstance(name, str) for name in names) or (given and len(names) < 2):
            raise CheckpointError(f"rename is {given!r}, but must map old names to new ones")
        self.rules = {old.rstrip("."): new.rstrip(".") for old, new in (given or {}).items()}
        self._olds: dict[str, list[str]] = {}
        for old, new in self.rules.items():
            self._olds.setdefault(new, []).append(old)

    def __bool__(self) -> bool:
        return bool(self.rules)

    def _rule_for(self, name: str) -> str | None:
        return next((prefix for prefix in _prefixes(name) if prefix in self.rules), None)

    def new_name(self, name: str) -> str:
        old = self._rule_for(name)
        return name if old is None else _replace(name, old, self.rules[old])

    def old_names(self, name: str) -> list[str]:
        """Returns the names that would be renamed to this one, the most specific first."""
        rules = ((new, old) for new in _prefixes(name) for old in self._olds.get(new, ()))
        found = [_replace(name, new, old) for new, old in rules]
        return [old for old in (*found, name) if self.new_name(old) == name]

    def new_path(self, path: Path) -> Path:
        """Returns the renamed path, which keeps the nesting as far as the new name allows."""
        name = dotted(path)
        if (renamed := self.new_name(name)) == name:
            return path
        levels = [key.split(".") for key in key_strings(path)]
        new = renamed.split(".")
        kept = len(name.split(".")) - len(old.split(".") if (old := self._rule_for(name)) else ())
        first, last = 0, len(path)
        while last and len(levels[last - 1]) <= kept:
            last -= 1
            kept -= len(levels[last])
            new = new[: -len(levels[last])]
        while first < last and new[: len(levels[first])] == levels[first]:
            new = new[len(levels[first]) :]
            first += 1
        middle: list[Key] = []
        if len(new) == sum(map(len, levels[first:last])):
            for own in levels[first:last]:
                middle.append(".".join(new[: len(own)]))
                new = new[len(own) :]
        elif any(new):
            middle.append(".".join(new))
        return (*path[:first], *middle, *path[last:])
