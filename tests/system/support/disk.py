"""What a power loss may leave of the changes in an instrumented daemon's journal.

The model promises no more than POSIX does. A file's sync keeps its bytes but not its name, and a
folder's sync keeps its names. Any other change of a name may be lost, whatever came after it, and
so may any sector of a write. Only a rename is atomic."""

import pathlib
from typing import NamedTuple

SECTOR = 512


class Entry(NamedTuple):
    call: str
    inode: str
    folder: str
    name: str
    other: str
    number: int
    data: bytes


def read_journal(path):
    rows = (line.split("\t") for line in path.read_text().splitlines())
    return [Entry(*texts, int(number), bytes.fromhex(data)) for *texts, number, data in rows]


def note_durable(path, number):
    with path.open("a") as journal:
        journal.write(f"durable\t\t\t\t\t{number}\t\n")


class File:
    def __init__(self):
        self.synced, self.pending = b"", []

    def survivor(self, survives):
        data = bytearray(self.synced)
        for entry in self.pending:
            if entry.call != "write" and survives():
                size = entry.number if entry.call == "truncate" else max(entry.number, len(data))
                data = data[:size].ljust(size, b"\0")
            for at in range(0, len(entry.data), SECTOR):
                if survives():
                    sector, start = entry.data[at : at + SECTOR], entry.number + at
                    data += bytes(max(start - len(data), 0))
                    data[start : start + len(sector)] = sector
        return bytes(data)

    def sync(self):
        self.synced, self.pending = self.survivor(lambda: True), []


class Folder:
    def __init__(self):
        self.synced, self.pending = {}, []

    def names(self, survives=lambda: True):
        names = dict(self.synced)
        for change in self.pending:
            names |= change if survives() else {}
        return {name: node for name, node in names.items() if node}

    def survivor(self, survives):
        """Nested pairs of name and content."""
        return tuple(
            (n, node.survivor(survives)) for n, node in sorted(self.names(survives).items())
        )

    def sync(self):
        self.synced, self.pending = self.names(), []


class Disk:
    """The files and folders below `top`, which starts empty."""

    def __init__(self, top):
        self.top, self._path, self._files = Folder(), top, {}

    def _folder(self, path):
        """Folders are made on first sight, since trainers make them too."""
        folder = self.top
        for name in path.relative_to(self._path).parts:
            if name not in folder.names():
                folder.pending.append({name: Folder()})
            folder = folder.names()[name]
        return folder

    def apply(self, entry):
        path = pathlib.Path(entry.folder)
        if entry.call == "sync":
            self._files[entry.inode].sync()
        elif entry.call in ("write", "truncate", "reserve"):
            self._files[entry.inode].pending.append(entry)
        elif entry.call == "sync_folder":
            above = [path, *path.parents][entry.number]
            if above.is_relative_to(self._path):
                self._folder(above).sync()
        elif entry.call != "durable":
            self._change_names(self._folder(path), entry)

    def _change_names(self, folder, entry):
        node = folder.names().get(entry.name)
        if entry.call == "create" and not node:
            self._files[entry.inode] = File()
            folder.pending.append({entry.name: self._files[entry.inode]})
        elif entry.call == "rename" and "/" in entry.other:
            # A rename into a subfolder is only a way to remove the file.
            folder.pending.append({entry.name: None})
        elif entry.call == "rename":
            folder.pending.append({entry.name: None, entry.other: node})
        elif entry.call == "link":
            folder.pending.append({entry.other: self._files.get(entry.number, node)})
        elif entry.call in ("remove", "remove_folder"):
            folder.pending.append({entry.name: None})


def write_out(survivor, path):
    if isinstance(survivor, bytes):
        path.write_bytes(survivor)
        return
    path.mkdir()
    for name, content in survivor:
        write_out(content, path / name)
